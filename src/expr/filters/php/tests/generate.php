<?php
// Prints one seeded value per line: its serialize() output in hex, a space, and the JSON of its unserialize() result.

enum Suit { case Hearts; case Spades; }

class BaseClass
{
    private $secret;
    protected $shared;

    public function __construct($secret, $shared) { [$this->secret, $this->shared] = [$secret, $shared]; }
}

class DerivedClass extends BaseClass
{
    private $secret;
    private $own;
    public $name;

    public function __construct(int $depth)
    {
        parent::__construct(generate_value($depth), generate_value($depth));
        [$this->secret, $this->own, $this->name] = [generate_value($depth), generate_value($depth), generate_text()];
    }
}

function choose_random(array $choices) { return $choices[mt_rand(0, count($choices) - 1)]; }

function generate_text(): string
{
    $parts = ['a', 'key', '0', '1', '-', 'é', '表', '𝄞', '"', '";', '}', 's:1:"', 'i:0;', '\\', '/', "\n", "\x00", ' '];
    for ($text = '', $remaining = mt_rand(0, 5); $remaining > 0; $remaining--) {
        $text .= choose_random($parts);
    }
    return $text;
}

function generate_members(int $depth, callable $key): array
{
    $members = [];
    for ($index = 0, $count = $depth == 1 ? choose_random([0, 2, 5, 12, 40]) : mt_rand(0, 4); $index < $count; $index++) {
        $name = $key($index);
        unset($members[$name]);
        if ($members && mt_rand(0, 9) == 0) {
            $members[$name] = &$members[array_rand($members)];
        } else {
            $members[$name] = generate_value($depth);
        }
    }
    return $members;
}

function generate_value(int $depth)
{
    global $objects;
    $child_depth = $depth + 1;
    $value = match (mt_rand($depth == 0 ? 5 : 0, $depth < 4 ? 14 : 7)) {
        0 => choose_random([null, true, false]),
        1 => choose_random([0, -1, PHP_INT_MAX, PHP_INT_MIN, mt_rand(), -mt_rand()]),
        2 => choose_random([0.1, -0.0, 1.0, 1e25, 5e-324, PHP_FLOAT_MAX, INF, -INF, NAN, mt_rand() / mt_rand(1, 1000)]),
        3 => unpack('d', pack('NN', mt_rand() * 2, mt_rand()))[1],
        4, 5 => generate_text(),
        6 => choose_random(Suit::cases()),
        7 => $objects ? choose_random($objects) : new DateTime('@' . mt_rand()),
        8, 9 => generate_members($child_depth, fn ($index) => $index),
        10 => generate_members($child_depth, fn ($index) => mt_rand(0, 3) ? $index : mt_rand(-2, 50)),
        11 => generate_members($child_depth, fn () => generate_text()),
        12 => (object) generate_members($child_depth, fn () => ltrim(generate_text(), "\0")),
        13 => new DerivedClass($child_depth),
        14 => serialize([generate_text(), mt_rand()]),
    };
    if (is_object($value)) {
        $objects[] = $value;
    }
    return $value;
}

// Converts only the values that json_encode would omit or reject.
function to_expected($value)
{
    if (is_float($value) && !is_finite($value)) {
        return (string) $value;
    } elseif ($value instanceof UnitEnum) {
        return $value->name;
    } elseif (is_object($value)) {
        $properties = new stdClass();
        foreach ((array) $value as $key => $property) {
            $name = preg_replace(['/^\0(\w+)\0secret$/', '/^\0[\w*]+\0/'], ['$1::secret', ''], $key);
            $properties->$name = to_expected($property);
        }
        return $properties;
    }
    return is_array($value) ? array_map('to_expected', $value) : $value;
}

mt_srand((int) $argv[1]);
for ($remaining = (int) $argv[2]; $remaining > 0; $remaining--) {
    $objects = [];
    $serialized = serialize(generate_value(0));
    $json = json_encode(to_expected(unserialize($serialized)), JSON_THROW_ON_ERROR | JSON_PRESERVE_ZERO_FRACTION);
    echo bin2hex($serialized), ' ', $json, "\n";
}
