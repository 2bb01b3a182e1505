//! Fuzzes the decoder with mutated values. `ROWFERRY_FUZZ_SECONDS` replaces the short, seeded run with a random one of
//! that duration.

use std::time::{Duration, Instant};

use super::against_php::generate_cases;
use crate::expr::filters::charset::Charset;
use crate::expr::filters::php::decode::{BinaryPolicy, Options, decode_to_json};
use crate::expr::filters::php::fast_path;
use crate::expr::filters::php::reader::LengthMode;
use crate::expr::filters::php::repair::looks_serialized;
use crate::record::json;

const TOKENS: &str = "R:1; R:2; R:3; r:2; r:4; N; i:0; i:-01; b:1; d:1e9; d:NAN; a:1:{ a:2:{i:0; } \"; s:0:\"\"; \
    S:1:\"\\ff\"; S:2:\"\\ C:1:\"A\":2:{N;} O:1:\"A\":1:{ E:3:\"A:B\"; s:4:\"\0*\0c\"; s:1:\"c\"; 18446744073709551616 + - é";

fn mutate_value(value: &mut Vec<u8>, other: &[u8], random: &mut fastrand::Rng) {
    let mut choose_range = |bytes: &[u8]| {
        // Half of the ranges are aligned to tokens, so that more mutations get past the tokenizer.
        let mut start = random.usize(..=bytes.len());
        let mut length = random.usize(..24);
        let get_token_length =
            |from: usize| bytes[from..].iter().position(|byte| b";{}".contains(byte)).map_or(0, |offset| offset + 1);
        if random.bool() {
            start += get_token_length(start);
            length = get_token_length(start);
        }
        start..bytes.len().min(start + length)
    };
    let range = choose_range(value);
    let other_range = choose_range(other);
    let tokens: Vec<_> = TOKENS.split(' ').collect();
    match random.u8(..6) {
        0 => drop(value.drain(range)),
        1 => drop(value.splice(range, other[other_range].iter().copied())),
        2 => drop(value.splice(range, other.iter().copied())),
        3 => value[range].iter_mut().take(1).for_each(|byte| *byte = random.u8(..)),
        4 => {
            value[range].iter_mut().filter(|byte| byte.is_ascii_digit()).for_each(|byte| *byte = random.u8(b'0'..=b'9'))
        }
        _ => drop(value.splice(range, tokens[random.usize(..tokens.len())].bytes())),
    }
}

#[test]
fn any_input_returns_valid_json_or_an_error_with_an_offset() {
    let duration =
        std::env::var("ROWFERRY_FUZZ_SECONDS").ok().map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let seed = if duration.is_some() { fastrand::u64(..1 << 31) } else { 20270102 };
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut corpus: Vec<_> = generate_cases(seed, 1000).into_iter().map(|(value, _)| value).collect();
    corpus.retain(|value| value.len() < 2000);
    let originals = corpus.clone();
    let started_at = Instant::now();
    let mut case_count = 0u64;
    let mut accepted_count = 0u64;
    let mut max_elapsed = Duration::ZERO;
    let mut fast_path_count = 0u64;
    while duration.map_or(case_count < 20_000, |duration| started_at.elapsed() < duration) {
        let parent_index = random.usize(..corpus.len());
        // Without resets, the corpus drifts to values that the fast path never accepts.
        if random.u8(..50) == 0 {
            corpus[parent_index].clone_from(&originals[parent_index]);
        }
        let mut value = corpus[parent_index].clone();
        for _ in 0..random.u8(1..4) {
            mutate_value(&mut value, &corpus[random.usize(..corpus.len())], &mut random);
        }
        let options = Options {
            charset: Charset::from_name(["utf8", "utf8", "latin1", "sjis"][random.usize(..4)]).unwrap(),
            binary: [BinaryPolicy::Fail, BinaryPolicy::Base64, BinaryPolicy::Latin1][random.usize(..3)],
            class_member: random.bool().then(|| "c".to_owned()),
        };
        let printable = value.escape_ascii();
        let case_started_at = Instant::now();
        let is_serialized = looks_serialized(&value);
        let mut is_valid = false;
        for length_mode in [LengthMode::Exact, LengthMode::Verified, LengthMode::Ignored] {
            match decode_to_json(&value, &options, length_mode) {
                Ok(document) => {
                    assert!(json::validate(&document).is_ok(), "{printable}");
                    assert!(document.len() <= 1000 * value.len(), "{printable}");
                    is_valid |= length_mode == LengthMode::Exact;
                }
                Err(error) => assert!(error.offset <= value.len(), "{printable}"),
            }
        }
        if let Some(document) = fast_path::decode_to_json(&value, options.charset) {
            let expected = decode_to_json(&value, &Options { class_member: None, ..options }, LengthMode::Exact);
            assert_eq!(Some(document), expected.ok(), "{printable}");
            fast_path_count += 1;
        }
        assert!(is_serialized || !is_valid, "{printable}");
        case_count += 1;
        accepted_count += u64::from(is_valid);
        max_elapsed = max_elapsed.max(case_started_at.elapsed());
        // A mutant that decodes replaces its parent, which produces valid values that PHP would never write.
        if is_valid && (corpus[parent_index].len()..4000).contains(&value.len()) {
            corpus[parent_index] = value;
        }
    }
    println!(
        "{case_count} values, {accepted_count} accepted, {fast_path_count} on the fast path, maximum {max_elapsed:?}"
    );
    assert!(accepted_count > case_count / 100 && fast_path_count > case_count / 1000);
}
