//! Runs a template as Jinja2 does in transformers.
//!
//! minijinja parses it. Its own engine is not used: that has Rust's values where templates count on
//! Python's, no way to replace an operator, and no bound on memory.

mod calls;
mod expressions;
mod filters;
mod loops;
mod predicates;
mod sequence_filters;
mod statements;
mod syntax;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::machinery::ast::Macro;

use super::python::{Value, check_size};

/// What a template may spend. A byte that it keeps costs 1, so this bounds its memory too.
const FUEL: usize = 512 << 20;
/// What each statement and expression costs.
const STEP: usize = 32;
/// Reading this many bytes costs 1.
const READ_PER_FUEL: usize = 32;
/// How deep statements, expressions and calls may nest together.
const MAX_DEPTH: usize = 2000;
/// Enough for `MAX_DEPTH`, and for the parser on the longest template. Pages are used on demand.
const STACK_SIZE: usize = 256 << 20;

/// The text of the template `source` with these variables.
pub fn render(source: &str, variables: &[(&str, Value)]) -> Result<String> {
    std::thread::scope(|threads| {
        let builder = std::thread::Builder::new().stack_size(STACK_SIZE);
        let thread = builder.spawn_scoped(threads, || render_here(source, variables));
        thread.context("cannot start a thread")?.join().map_err(|_| anyhow!("it crashed"))?
    })
}

fn render_here(source: &str, variables: &[(&str, Value)]) -> Result<String> {
    let source = syntax::translate(source)?;
    let template = syntax::parse(&source)?;
    let scope = Rc::<Scope>::default();
    for (name, value) in calls::globals().chain(variables.iter().cloned()) {
        scope.set(name, value);
    }
    let mut interpreter = Interpreter {
        source: &source,
        fuel: FUEL,
        depth: 0,
        line: 1,
        macros: Vec::new(),
        namespaces: Vec::new(),
        loops: Vec::new(),
    };
    let mut out = String::new();
    let flow = interpreter.run(std::slice::from_ref(&template), &scope, &mut out);
    flow.with_context(|| format!("line {}", interpreter.line))?;
    Ok(out)
}

/// The variables of the template, of a macro's call, or of one iteration of a loop.
#[derive(Default)]
struct Scope<'a> {
    variables: RefCell<HashMap<&'a str, Value>>,
    parent: Option<Rc<Self>>,
}

impl<'a> Scope<'a> {
    fn child(self: &Rc<Self>) -> Rc<Self> {
        Rc::new(Self { variables: RefCell::default(), parent: Some(self.clone()) })
    }

    fn get(&self, name: &str) -> Value {
        match (self.variables.borrow().get(name), &self.parent) {
            (Some(value), _) => value.clone(),
            (None, Some(parent)) => parent.get(name),
            (None, None) => Value::Undefined,
        }
    }

    /// Gives the value that it replaces.
    fn set(&self, name: &'a str, value: Value) -> Option<Value> {
        self.variables.borrow_mut().insert(name, value)
    }
}

/// One run of a template. Values name what is in its tables by place, so they form no cycles.
struct Interpreter<'a> {
    source: &'a str,
    fuel: usize,
    depth: usize,
    /// Of the expression that was evaluated last.
    line: u16,
    macros: Vec<(&'a Macro<'a>, Rc<Scope<'a>>)>,
    namespaces: Vec<HashMap<Value, Value>>,
    loops: Vec<loops::Loop<'a>>,
}

impl Interpreter<'_> {
    fn spend(&mut self, fuel: usize) -> Result<()> {
        self.fuel = self.fuel.checked_sub(fuel).context("it takes too much time or memory")?;
        Ok(())
    }

    /// Pays for going through `size` bytes.
    fn read(&mut self, size: usize) -> Result<()> {
        self.spend(STEP + size / READ_PER_FUEL)
    }

    /// Pays for the memory of a result, if it is new.
    fn keep(&mut self, value: Value) -> Result<Value> {
        if value.is_unshared() {
            check_size(value.size())?;
            self.spend(value.size())?;
        }
        Ok(value)
    }

    /// Pays most of a freed string back, so that a template can build a long text piece by piece.
    fn release(&mut self, value: Value) {
        if value.as_str().is_some() && value.is_unshared() {
            self.fuel += value.size() - value.size().div_ceil(READ_PER_FUEL);
        }
    }

    /// Takes a step, one level deeper.
    fn nested<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.spend(STEP)?;
        ensure!(self.depth < MAX_DEPTH, "it recurses too deep");
        self.depth += 1;
        let result = step(self);
        self.depth -= 1;
        result
    }
}
