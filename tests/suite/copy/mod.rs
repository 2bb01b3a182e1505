//! The MySQL target.

mod altered_target;
mod conflicts;
mod counters;
mod dialects;
mod faults;
mod generated_columns;
mod keyless;
mod lossy_values;
mod privileges;
mod random_tables;
mod routing;
mod schema_loss;
mod schemas;
mod settings;
mod slow_commit;
mod triggers;
mod uncreatable;
mod values;
