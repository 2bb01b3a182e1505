//! `php-decode FILE [PASSES]` reads serialized values, one a line in hex. It prints each one's JSON, or with PASSES the
//! seconds taken to decode them all that many times.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use rowferry::{AllowedVariables, ResolvedColumn, Rows, Scope, Template, ValueRef, ValueType};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut rows = Rows::new(1);
    for line in std::fs::read_to_string(arguments.next().ok_or("usage: php-decode FILE [PASSES]")?)?.lines() {
        rows.push_value(ValueRef::new(ValueType::Text, &hex::decode(line)?));
        rows.end_row();
    }
    let visible = AllowedVariables { allows_row: true, variables: &[] };
    let mut template = Template::parse("{{ row.v | php }}", visible, &|text| Ok(text.to_owned()))?;
    template.bind_columns(&mut |_, _| Ok(ResolvedColumn { index: 0, charset: None }))?;

    let passes: Option<u32> = arguments.next().map(|passes| passes.parse()).transpose()?;
    let (started, mut scope) = (Instant::now(), Scope::default());
    for row in (0..passes.unwrap_or(1)).flat_map(|_| rows.iter()) {
        scope.row = Some(row);
        let json = black_box(template.evaluate(&scope)?);
        if passes.is_none() {
            println!("{}", json.as_value_ref().as_str()?);
        }
    }
    if passes.is_some() {
        println!("{}", started.elapsed().as_secs_f64());
    }
    Ok(())
}
