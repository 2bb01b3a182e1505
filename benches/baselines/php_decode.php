<?php
// The same job and arguments as ../php_decode.rs, with PHP's own functions.

const FLAGS = JSON_UNESCAPED_UNICODE | JSON_UNESCAPED_SLASHES | JSON_THROW_ON_ERROR;

$values = array_map('hex2bin', file($argv[1], FILE_IGNORE_NEW_LINES));
if (!isset($argv[2])) {
    foreach ($values as $value) {
        echo json_encode(unserialize($value), FLAGS), "\n";
    }
    exit;
}

$startTime = hrtime(true);
for ($remainingPasses = (int) $argv[2]; $remainingPasses > 0; $remainingPasses--) {
    foreach ($values as $value) {
        $json = json_encode(unserialize($value), FLAGS);
    }
}
echo (hrtime(true) - $startTime) / 1e9, "\n";
