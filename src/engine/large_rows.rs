//! Bounds the memory that large rows take while they are read, sent or compared: several times their size.
//!
//! A row's size is unknown until it arrives. So ordinary reads, which run in parallel, refuse a large row before
//! buffering it, and that page is read again by one reader at a time. The working memory is reserved only for the
//! duration of a request, so a record that waits for a retry holds none.
//!
//! The order of acquisition is `LARGE_ROW_READER`, the job's memory budget, `WORKING_MEMORY`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use parking_lot::FairMutex;

use super::context::JobContext;
use crate::error::Result;
use crate::mysql::Connection;
use crate::record::{Batch, LARGE_ROW_BYTES, MemoryBudget, MemoryReservation};
use crate::source::{CHUNK_BYTES, Page};

const WORKING_MEMORY_BYTES: usize = 48 << 20;
/// The MySQL driver's socket buffer, packet and values, and the page or statement.
const DRIVER_COPY_COUNT: usize = 4;

static LARGE_ROW_READER: FairMutex<()> = FairMutex::new(());
static WORKING_MEMORY: LazyLock<Arc<MemoryBudget>> = LazyLock::new(|| MemoryBudget::new(WORKING_MEMORY_BYTES));

/// Calls `read` once there is memory for a page, and again if it meets a large row. The reservation is for its chunk.
pub fn read_page<T>(
    context: &JobContext<'_>,
    table_index: usize,
    connection: &mut Connection,
    read: impl Fn(&mut Connection) -> Result<(T, Page)>,
) -> Result<(T, Page, MemoryReservation)> {
    let JobContext { bound_job, memory_budget, cancellation, .. } = context;
    let last_row_bytes = &bound_job.tables[table_index].source.max_row_bytes;
    let resize_reservation = |(output, page): (T, Page), mut reservation: MemoryReservation| {
        last_row_bytes.store(page.rows.get_max_row_bytes(), Relaxed);
        reservation.resize(CHUNK_BYTES.max(page.rows.estimate_transformed_bytes()));
        (output, page, reservation)
    };
    if last_row_bytes.load(Relaxed) < LARGE_ROW_BYTES {
        let reservation = memory_budget.reserve(CHUNK_BYTES, cancellation);
        if let Some(result) = connection.try_without_large_rows(&read)? {
            return Ok(resize_reservation(result, reservation));
        }
    }
    let _reader = LARGE_ROW_READER.lock();
    let reservation = memory_budget.reserve(CHUNK_BYTES, cancellation);
    let working_bytes = match last_row_bytes.load(Relaxed) {
        ..LARGE_ROW_BYTES => WORKING_MEMORY_BYTES,
        row_bytes => DRIVER_COPY_COUNT * row_bytes,
    };
    let _working_memory = WORKING_MEMORY.reserve_fifo(working_bytes, cancellation);
    let result = read(connection);
    connection.release_buffers();
    Ok(resize_reservation(result?, reservation))
}

/// Waits for the memory that a request to the target needs, if `batch` has large rows.
pub fn reserve_working_memory(context: &JobContext<'_>, batch: &Batch) -> Option<MemoryReservation> {
    // An HTTP request takes about as much as the row and its transformed record together.
    let copy_count = if context.capabilities.is_external_service { 1 } else { DRIVER_COPY_COUNT };
    let byte_count = copy_count * batch.sum_large_row_bytes();
    (byte_count > 0).then(|| WORKING_MEMORY.reserve_fifo(byte_count, context.cancellation))
}
