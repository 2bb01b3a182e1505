//! Compiles, binds and evaluates a call of a custom filter.
//!
//! A compiled call has one operand for the input, followed by one for each parameter in declaration order.

use super::definition::{Arguments, Filter, FilterCall, FilterResult, Implementation, MAX_PARAMETER_COUNT};
use crate::error::suggest_name;
use crate::expr::ast::{ColumnEncoding, ColumnResolver, Node, Op};
use crate::expr::scope::Scope;
use crate::expr::temporal_tracker::TemporalTracker;
use crate::record::{Value, ValueType};

const NO_ARGUMENTS: Arguments<'static> = [Value::MISSING; MAX_PARAMETER_COUNT];

impl Filter {
    /// `operands` are the input and the arguments; `keywords` names the last of them.
    pub fn compile_call(&'static self, operands: Vec<Node>, keywords: &[String]) -> Result<Node, String> {
        let add_context = |error| format!("`{}`: {error}", self.name);
        let mut operands = self.order_arguments(operands, keywords)?;
        for (parameter, argument) in self.parameters.iter().zip(&mut operands[1..]) {
            if !argument.depends_on_record() {
                self.fold_constant(parameter, argument).map_err(add_context)?;
            }
        }
        let prepared = match (self.implementation, self.get_literal_options(&operands)) {
            (_, None) if self.prepare_raw.is_some() => {
                return Err(add_context("the arguments must be constants that do not depend on the record".into()));
            }
            (Implementation::Prepared(prepare), Some(options)) => Some(prepare(&options).map_err(add_context)?),
            _ => None,
        };
        Ok(Node::Apply(Op::Filter(FilterCall { filter: self, prepared }), operands))
    }

    /// Evaluates and validates a constant `argument`, and replaces it with its value.
    fn fold_constant(&self, parameter: &str, argument: &mut Node) -> Result<(), String> {
        let tracker = TemporalTracker::default();
        let scope = Scope { temporal_tracker: Some(&tracker), ..Scope::default() };
        let value = argument.evaluate_operand(&scope)?.into_owned();
        if value.value_type != ValueType::Missing {
            (self.validate_literal)(parameter, value.as_value_ref())?;
        }
        // In a folded list or map, a date would lose its type.
        if value.value_type != ValueType::Json || tracker.is_empty() {
            *argument = Node::Const(value);
        }
        Ok(())
    }

    fn order_arguments(&self, mut operands: Vec<Node>, keywords: &[String]) -> Result<Vec<Node>, String> {
        let Self { name, parameters, .. } = self;
        let keyword_arguments = operands.split_off(operands.len() - keywords.len());
        if operands.len() > 1 + parameters.len() {
            return Err(match parameters {
                [] => format!("`{name}` takes no arguments"),
                _ => format!("too many arguments: `{name}` takes only `{}`", parameters.join("`, `")),
            });
        }
        operands.resize(1 + parameters.len(), Node::Const(Value::MISSING));
        let is_omitted =
            |operand: &Node| matches!(operand, Node::Const(value) if value.value_type == ValueType::Missing);
        for (keyword, argument) in keywords.iter().zip(keyword_arguments) {
            let Some(parameter_index) = parameters.iter().position(|parameter| parameter == keyword) else {
                let hint = suggest_name(keyword, parameters.iter().copied());
                return Err(format!("`{name}` has no argument `{keyword}`{hint}"));
            };
            let operand = &mut operands[1 + parameter_index];
            if !is_omitted(operand) {
                return Err(format!("the argument `{keyword}` of `{name}` is specified twice"));
            }
            *operand = argument;
        }
        match operands[1..=self.required_count].iter().position(is_omitted) {
            Some(parameter_index) => Err(format!("`{name}` requires the argument `{}`", parameters[parameter_index])),
            None => Ok(operands),
        }
    }

    fn has_charset_option(&self, options: &Arguments<'_>) -> bool {
        self.parameters
            .iter()
            .zip(options)
            .any(|(name, option)| *name == "charset" && option.value_type != ValueType::Missing)
    }

    /// `None` if any option is not a literal.
    fn get_literal_options<'a>(&self, operands: &'a [Node]) -> Option<Arguments<'a>> {
        let mut options = NO_ARGUMENTS;
        for (option, operand) in options.iter_mut().zip(&operands[1..=self.option_count]) {
            let Node::Const(literal) = operand else { return None };
            *option = literal.as_value_ref().into();
        }
        Some(options)
    }
}

impl FilterCall {
    /// Whether the result is an element of a list or map among the operands.
    pub fn returns_element(&self) -> bool {
        self.filter.name == "lookup"
    }

    pub fn bind_columns(&mut self, operands: &mut [Node], resolve: &mut ColumnResolver<'_>) -> Result<(), String> {
        if let Some(raw_column) = self.bind_raw_column(operands, resolve)? {
            operands[0] = raw_column;
            return Ok(());
        }
        operands.iter_mut().try_for_each(|operand| operand.bind_columns(resolve))
    }

    /// Returns the input operand that reads the column's raw bytes, or `None` if the filter needs UTF-8.
    fn bind_raw_column(&mut self, operands: &[Node], resolve: &mut ColumnResolver<'_>) -> Result<Option<Node>, String> {
        let Some(prepare_raw) = self.filter.prepare_raw else { return Ok(None) };
        let Node::Column { name, .. } = &operands[0] else { return Ok(None) };
        let Some(options) = self.filter.get_literal_options(operands) else { return Ok(None) };
        if self.filter.has_charset_option(&options) {
            return Ok(None);
        }
        let column = resolve(name, ColumnEncoding::Raw)?;
        if let Some(charset) = &column.charset {
            let Some(prepared) = prepare_raw(&options, charset) else { return Ok(None) };
            self.prepared = Some(prepared);
        }
        Ok(Some(Node::Column { name: name.clone(), encoding: ColumnEncoding::Raw, index: column.index }))
    }

    #[inline]
    pub fn evaluate<'a>(&self, operands: &'a [Node], scope: &Scope<'a>) -> FilterResult<'a> {
        // The common input, a column, is built in place: copying a value that was just written stalls the CPU.
        if let (Node::Column { index, .. }, Some(row)) = (&operands[0], scope.row)
            && let input = row.get_value(*index)
            && input.value_type != ValueType::Json
        {
            return self.apply_to_input(input.into(), operands, scope);
        }
        self.apply_to_input(operands[0].evaluate_operand(scope)?, operands, scope)
    }

    #[inline(always)]
    fn apply_to_input<'a>(&self, input: Value<'a>, operands: &'a [Node], scope: &Scope<'a>) -> FilterResult<'a> {
        let Filter { implementation, parameters, option_count, accepts_null, name, .. } = self.filter;
        if input.value_type.is_null() && !accepts_null {
            return Ok(input);
        }
        let mut result = match (&self.prepared, implementation) {
            (Some(prepared), _) if *option_count == parameters.len() => prepared(input, const { &NO_ARGUMENTS }),
            (None, Implementation::Direct(apply)) if parameters.is_empty() => apply(input, const { &NO_ARGUMENTS }),
            _ => self.apply_with_arguments(input, operands, scope),
        };
        if let Err(error) = &mut result {
            *error = format!("{name}: {error}");
        }
        result
    }

    #[inline(never)]
    fn apply_with_arguments<'a>(&self, input: Value<'a>, operands: &'a [Node], scope: &Scope<'a>) -> FilterResult<'a> {
        let parsed_option_count = if self.prepared.is_some() { self.filter.option_count } else { 0 };
        let mut arguments = NO_ARGUMENTS;
        for (argument, operand) in arguments.iter_mut().zip(&operands[1..]).skip(parsed_option_count) {
            *argument = operand.evaluate_operand(scope)?;
            // An undefined member is passed as NULL, because `Missing` means an omitted argument.
            if argument.value_type == ValueType::Missing && !matches!(operand, Node::Const(_)) {
                *argument = Value::NULL;
            }
        }
        match (&self.prepared, self.filter.implementation) {
            (Some(prepared), _) => prepared(input, &arguments),
            (None, Implementation::Prepared(prepare)) => prepare(&arguments)?(input, &arguments),
            (None, Implementation::Direct(apply)) => apply(input, &arguments),
        }
    }
}
