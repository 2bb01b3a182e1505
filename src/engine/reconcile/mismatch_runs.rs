//! Groups the records that do not match the target into runs of consecutive deliveries. No I/O.
//!
//! Changes to rows are scattered, and a restore loses consecutive deliveries, so a run tells the two apart.

use std::collections::BTreeMap;

use crate::record::ChunkId;
use crate::targets::RecordOutcome;

/// Collects pages in any order.
#[derive(Default)]
pub struct MismatchRuns(BTreeMap<(ChunkId, u32), Vec<Segment>>);

enum Segment {
    Matching,
    Absent,
    Different(u32),
}

#[derive(Debug, Default, PartialEq)]
pub struct MismatchRun {
    pub different: Vec<(ChunkId, u32)>,
    pub has_absent: bool,
}

impl MismatchRuns {
    /// `records` are slots in ascending order. One that could not be compared does not end a run.
    pub fn add_page<'a>(&mut self, chunk: ChunkId, records: impl Iterator<Item = (u32, &'a RecordOutcome)>) {
        let mut records = records.peekable();
        let Some(&(first_slot, _)) = records.peek() else { return };
        let mut segments = Vec::new();
        for (slot, answer) in records {
            match (answer, segments.last()) {
                (RecordOutcome::Different(_), _) => segments.push(Segment::Different(slot)),
                (RecordOutcome::Absent, Some(Segment::Absent)) => {}
                (RecordOutcome::Absent, _) => segments.push(Segment::Absent),
                (_, Some(Segment::Matching)) => {}
                (answer, _) if answer.is_found() => segments.push(Segment::Matching),
                _ => {}
            }
        }
        self.0.insert((chunk, first_slot), segments);
    }

    /// Only the runs that have a different record.
    pub fn into_runs(self) -> Vec<MismatchRun> {
        let mut runs = Vec::new();
        let mut run = MismatchRun::default();
        for ((chunk, _), segments) in self.0 {
            for segment in segments {
                match segment {
                    Segment::Different(slot) => run.different.push((chunk, slot)),
                    Segment::Absent => run.has_absent = true,
                    Segment::Matching => runs.push(std::mem::take(&mut run)),
                }
            }
        }
        runs.push(run);
        runs.retain(|run| !run.different.is_empty());
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Cause, RecordError};

    #[test]
    fn a_run_spans_chunks_and_ends_at_a_matching_record() {
        let different = RecordOutcome::Different(RecordError::new(Cause::Conflict, ""));
        let [first, second] = [0, 1].map(|number| ChunkId { table: 0, number });
        let mut runs = MismatchRuns::default();
        runs.add_page(
            second,
            (0..).zip([&different, &RecordOutcome::NotSent, &RecordOutcome::Absent, &RecordOutcome::Same]),
        );
        runs.add_page(first, (0..).zip([&different, &RecordOutcome::Same, &RecordOutcome::Same, &different]));
        let expected = [
            MismatchRun { different: vec![(first, 0)], has_absent: false },
            MismatchRun { different: vec![(first, 3), (second, 0)], has_absent: true },
        ];
        assert_eq!(runs.into_runs(), expected);
    }
}
