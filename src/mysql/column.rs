//! A column's definition, and its type parsed from the server's description.

use crate::record::ValueType;

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    /// As the server writes it: `varchar(20)`, `bigint(20) unsigned`.
    pub sql_type: String,
    pub ty: Type,
    pub collation: Option<String>,
    pub nullable: bool,
    pub generated: bool,
    pub auto_increment: bool,
    pub has_default: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Integer {
        min: i128,
        max: i128,
    },
    Year,
    Bit {
        width: u32,
    },
    Decimal {
        digits: u32,
        scale: u32,
        unsigned: bool,
    },
    /// With `scale`, as in `FLOAT(7,2)`, the server rounds.
    Float {
        double: bool,
        scale: Option<u32>,
    },
    /// CHAR and VARCHAR count characters and the TEXT types bytes. CHAR drops trailing spaces.
    Text {
        length: u64,
        in_bytes: bool,
        fixed: bool,
    },
    /// BINARY pads with zero bytes.
    Binary {
        length: u64,
        fixed: bool,
    },
    Enum(Vec<String>),
    Set(Vec<String>),
    Date,
    DateTime {
        precision: u32,
    },
    Timestamp {
        precision: u32,
    },
    Time {
        precision: u32,
    },
    /// MySQL parses and normalises it. MariaDB keeps the text.
    Json {
        parsed: bool,
    },
    /// Geometry and vectors: bytes in the server's own layout.
    Opaque,
    /// MariaDB's UUID and INET types, which are transferred as text.
    UuidOrInet,
}

impl Column {
    pub fn new(name: &str, sql_type: &str) -> Self {
        Self {
            name: name.to_owned(),
            sql_type: sql_type.to_owned(),
            ty: Type::parse(sql_type),
            collation: None,
            nullable: true,
            generated: false,
            auto_increment: false,
            has_default: false,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name) || (!name.is_ascii() && self.name.to_lowercase() == name.to_lowercase())
    }

    /// Whether an `INSERT` that omits the column fails.
    pub fn requires_value(&self) -> bool {
        !(self.nullable
            || self.has_default
            || self.generated
            || self.auto_increment
            || matches!(self.ty, Type::Enum(_)))
    }

    pub fn charset(&self) -> Option<&str> {
        self.collation.as_deref().and_then(|collation| collation.split('_').next())
    }

    /// Whether it is a TEXT or a BLOB.
    pub fn is_text_or_blob(&self) -> bool {
        self.sql_type.ends_with("text") || self.sql_type.ends_with("blob")
    }

    /// Whether it can hold characters of four bytes, which the server prints as `?` in a definition.
    pub fn supports_four_byte_characters(&self) -> bool {
        matches!(self.charset(), Some("utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030"))
    }

    /// Whether a label of this ENUM or SET may differ from the one that the server prints.
    pub fn has_ambiguous_labels(&self) -> bool {
        matches!(&self.ty, Type::Enum(labels) | Type::Set(labels) if labels.iter().any(|label| label.contains('?')))
            && self.supports_four_byte_characters()
    }

    /// The type with its character set and collation, for a CREATE TABLE.
    pub fn format_definition(&self) -> String {
        match (self.charset(), &self.collation) {
            (Some(charset), Some(collation)) => {
                format!("{} CHARACTER SET {charset} COLLATE {collation}", self.sql_type)
            }
            _ => self.sql_type.clone(),
        }
    }

    /// Whether the server converts its text to other bytes for a UTF-8 session.
    pub fn is_transcoded(&self) -> bool {
        matches!(self.ty, Type::Text { .. } | Type::Json { .. })
            && self.charset().is_some_and(|charset| !charset.starts_with("utf8"))
    }

    /// Whether a round trip through UTF-8 may change a value. It cannot for latin1, where each byte has its own
    /// character.
    pub fn is_lossy_in_utf8(&self) -> bool {
        self.is_transcoded() && self.charset() != Some("latin1")
    }

    /// Its character set, with `utf8mb3` as `utf8`, so that the name is the same on every server.
    pub fn get_canonical_charset(&self) -> Option<&str> {
        self.charset().map(|charset| charset.trim_end_matches("mb3"))
    }

    /// An SQL expression for the column's stored bytes, which no conversion to UTF-8 can change.
    pub fn format_raw_select(&self) -> String {
        self.format_raw_expression(super::quote_name(&self.name))
    }

    /// Like `format_raw_select`, for an expression `sql` of this column's type.
    pub fn format_raw_expression(&self, sql: String) -> String {
        if self.is_transcoded() { format!("CONVERT({sql} USING binary)") } else { sql }
    }

    pub fn kind(&self) -> ValueType {
        match self.ty {
            Type::Integer { .. } | Type::Year | Type::Bit { .. } => ValueType::Integer,
            Type::Decimal { .. } => ValueType::Decimal,
            Type::Float { double: false, .. } => ValueType::Float,
            Type::Float { double: true, .. } => ValueType::Double,
            Type::Text { .. } | Type::Enum(_) | Type::Set(_) | Type::UuidOrInet => ValueType::Text,
            Type::Binary { .. } | Type::Opaque => ValueType::Binary,
            Type::Date => ValueType::Date,
            Type::DateTime { .. } => ValueType::DateTime,
            Type::Timestamp { .. } => ValueType::Timestamp,
            Type::Time { .. } => ValueType::Time,
            Type::Json { .. } => ValueType::Json,
        }
    }
}

impl Type {
    fn parse(sql_type: &str) -> Self {
        let name = sql_type.split(['(', ' ']).next().unwrap_or_default().to_lowercase();
        let arguments =
            sql_type.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')')).map_or("", |(inner, _)| inner);
        let parse_argument =
            |index: usize| arguments.split(',').nth(index).and_then(|argument| argument.trim().parse::<u32>().ok());
        let unsigned = sql_type.to_lowercase().contains(" unsigned");
        let build_integer = |bits: u32| match unsigned {
            true => Self::Integer { min: 0, max: (1 << bits) - 1 },
            false => Self::Integer { min: -(1 << (bits - 1)), max: (1 << (bits - 1)) - 1 },
        };
        let capacity = match name.trim_end_matches("text").trim_end_matches("blob") {
            "tiny" => 0xFF,
            "" => 0xFFFF,
            "medium" => 0xFF_FFFF,
            "long" => 0xFFFF_FFFF,
            _ => parse_argument(0).unwrap_or(1).into(),
        };
        let precision = parse_argument(0).unwrap_or(0);
        match name.as_str() {
            "tinyint" => build_integer(8),
            "smallint" => build_integer(16),
            "mediumint" => build_integer(24),
            "int" => build_integer(32),
            "bigint" => build_integer(64),
            "year" => Self::Year,
            "bit" => Self::Bit { width: parse_argument(0).unwrap_or(1) },
            "decimal" => Self::Decimal {
                digits: parse_argument(0).unwrap_or(10),
                scale: parse_argument(1).unwrap_or(0),
                unsigned,
            },
            "float" | "double" => Self::Float { double: name == "double", scale: parse_argument(1) },
            "char" | "varchar" => Self::Text { length: capacity, in_bytes: false, fixed: name == "char" },
            "tinytext" | "text" | "mediumtext" | "longtext" => {
                Self::Text { length: capacity, in_bytes: true, fixed: false }
            }
            "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
                Self::Binary { length: capacity, fixed: name == "binary" }
            }
            "enum" => Self::Enum(parse_labels(arguments)),
            "set" => Self::Set(parse_labels(arguments)),
            "date" => Self::Date,
            "datetime" => Self::DateTime { precision },
            "timestamp" => Self::Timestamp { precision },
            "time" => Self::Time { precision },
            "json" => Self::Json { parsed: true },
            "uuid" | "inet4" | "inet6" => Self::UuidOrInet,
            _ => Self::Opaque,
        }
    }
}

/// Parses a list of quoted labels, such as `'a','it''s','back\\slash'`.
fn parse_labels(list: &str) -> Vec<String> {
    let mut labels = Vec::new();
    let mut current_label: Option<String> = None;
    let mut chars = list.chars().peekable();
    while let Some(character) = chars.next() {
        match (character, &mut current_label) {
            ('\'', None) => current_label = Some(String::new()),
            (_, None) => {}
            ('\'', Some(_)) if chars.next_if_eq(&'\'').is_none() => labels.extend(current_label.take()),
            ('\\', Some(label)) => label.extend(chars.next().map(|escaped| match escaped {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                other => other,
            })),
            (_, Some(label)) => label.push(character),
        }
    }
    labels
}
