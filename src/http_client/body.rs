//! Reads a response's body as UTF-8, within a memory limit that all threads share.
//!
//! The decoded size is often unknown until the end, so a growing body is promoted through size classes. Each class has
//! its own budget, and a thread waits only for a larger class than the one it holds, which prevents deadlock.

use std::io::Read;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use ureq::{Body, Error};

use crate::cancellation::CancellationToken;
use crate::record::{MemoryBudget, MemoryReservation};

const MAX_BODY_BYTES: usize = 64 << 20;
/// A body up to this size needs no memory reservation.
const MAX_UNRESERVED_BYTES: usize = 128 << 10;

struct SizeClass {
    max_body_bytes: usize,
    budget: Arc<MemoryBudget>,
}

static SIZE_CLASSES: LazyLock<[SizeClass; 3]> = LazyLock::new(|| {
    [(1 << 20, 16 << 20), (8 << 20, 40 << 20), (MAX_BODY_BYTES, 40 << 20)]
        .map(|(max_body_bytes, limit)| SizeClass { max_body_bytes, budget: MemoryBudget::new(limit) })
});

/// Calls `on_wait` with the duration of each wait for memory.
pub fn read_body(body: Body, on_wait: impl Fn(Duration)) -> Result<(Vec<u8>, Option<MemoryReservation>), Error> {
    let content_length = body.content_length().map_or(0, |length| length.min(MAX_BODY_BYTES as u64) as usize);
    let encoding = body.charset().and_then(|label| Encoding::for_label_no_replacement(label.as_bytes()));
    let encoding = encoding.filter(|encoding| *encoding != UTF_8);
    let mut reader = DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .utf8_passthru(encoding.is_none())
        // `charset=UTF-16` leaves the byte order to the BOM.
        .bom_override(true)
        .strip_bom(true)
        .build_with_buffer(body.into_with_config().limit(MAX_BODY_BYTES as u64).reader(), [0; 1024])?;
    // Returns whether the body ended within `limit` bytes.
    let mut read_up_to = |limit: usize, bytes: &mut Vec<u8>| {
        reader.by_ref().take((limit + 1 - bytes.len()) as u64).read_to_end(bytes).map(|_| bytes.len() <= limit)
    };

    let mut bytes = Vec::new();
    if content_length <= MAX_UNRESERVED_BYTES {
        bytes.reserve_exact(content_length);
        if read_up_to(MAX_UNRESERVED_BYTES, &mut bytes)? {
            return Ok((bytes, None));
        }
    }
    let mut reservation = None;
    for class in SIZE_CLASSES.iter().filter(|class| content_length <= class.max_body_bytes) {
        let is_length_known = encoding.is_none() && bytes.len() < content_length;
        let limit = if is_length_known { content_length } else { class.max_body_bytes };
        let started_at = Instant::now();
        // Not cancellable: every other reservation ends with its request's timeout, and the response decides outcomes.
        reservation.replace(class.budget.reserve_fifo(limit, &CancellationToken::default()));
        on_wait(started_at.elapsed());
        // glibc maps a block of this size, so only the pages in use are resident, and no arena keeps them afterwards.
        bytes.reserve_exact(MAX_BODY_BYTES + 1 - bytes.len());
        if read_up_to(limit, &mut bytes)? {
            return Ok((bytes, reservation));
        }
    }
    Err(Error::BodyExceedsLimit(MAX_BODY_BYTES as u64))
}
