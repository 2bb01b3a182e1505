//! Server error numbers that callers act on.

pub const DENIED: [u16; 3] = [1044, 1142, 1143];
pub const DUPLICATE_ENTRY: u16 = 1062;
pub const NO_SUCH_TABLE: u16 = 1146;
