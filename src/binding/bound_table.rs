//! One source table, with everything that is needed to read and transform its rows.

use crate::config::TableConfig;
use crate::source::SourceTable;
use crate::targets::association::AssociationTable;
use crate::transform::Transformer;

pub struct BoundTable {
    /// Index into `job.source.databases`.
    pub source_index: usize,
    pub config: TableConfig,
    pub source: SourceTable,
    pub transformer: Transformer,
    pub association: Option<AssociationTable>,
}
