//! Digests the values of a record that its lookup depends on. Equal digests mean that the lookup is unchanged.
//!
//! Digests are persisted. They exclude constant text, so a new token in a header or URL does not change them.

use crate::expr::{Node, Op, Scope, Template, Variable};
use crate::record::Chunk;
use crate::targets::json_record::get_item;

/// The variables that `compute_digest` does not bind.
const UNBOUND_VARIABLES: [Variable; 6] =
    [Variable::Source, Variable::Table, Variable::Reply, Variable::Result, Variable::Status, Variable::Headers];

/// The largest subexpressions of a lookup's templates that can be evaluated from a record alone.
pub struct LookupInputs(Vec<Template>);

impl LookupInputs {
    pub fn new<'a>(templates: impl Iterator<Item = &'a Template>) -> Self {
        let mut inputs = Self(Vec::new());
        templates.for_each(|template| inputs.add_template(template));
        inputs
    }

    fn add_template(&mut self, template: &Template) {
        match template {
            Template::Value(node) => self.add_node(node),
            Template::Text(nodes) => nodes.iter().for_each(|node| self.add_node(node)),
            Template::List(elements) => elements.iter().for_each(|element| self.add_template(element)),
            Template::Object(members) => members.iter().for_each(|member| self.add_template(&member.value)),
        }
    }

    fn add_node(&mut self, node: &Node) {
        let expression = Template::Value(node.clone());
        if !expression.uses_row() {
            return;
        }
        let needs_context = UNBOUND_VARIABLES.iter().any(|variable| expression.uses_variable(*variable))
            || !expression.list_parent_references().is_empty();
        match node {
            // `Concat`, `List` and `Map` copy their constant operands, which may be tokens.
            Node::Apply(operator, operands) if needs_context || matches!(operator, Op::Concat | Op::List | Op::Map) => {
                operands.iter().for_each(|operand| self.add_node(operand));
            }
            _ => self.0.push(expression),
        }
    }

    pub fn compute_digest(&self, chunk: &Chunk, row_index: u32) -> u32 {
        let mut scope = Scope::default().with_variable(Variable::Item, get_item(chunk, row_index));
        scope.row = Some(chunk.rows.get_row(row_index as usize));
        if let Some(guid) = chunk.guids.get(row_index as usize) {
            scope = scope.with_variable(Variable::Guid, guid.as_value_ref());
        }
        let mut hasher = crc32fast::Hasher::new();
        for expression in &self.0 {
            match expression.evaluate(&scope) {
                Ok(value) if value.value_type.is_null() => hasher.update(b"n"),
                Ok(value) => {
                    hasher.update(b"v");
                    hasher.update(&(value.bytes.len() as u64).to_le_bytes());
                    hasher.update(&value.bytes);
                }
                Err(_) => hasher.update(b"e"),
            }
        }
        hasher.finalize()
    }
}
