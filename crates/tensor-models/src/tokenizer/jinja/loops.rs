//! `for`, and its variable `loop`.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use minijinja::machinery::ast::ForLoop;

use super::statements::Flow;
use super::{Interpreter, Scope};
use crate::tokenizer::python::{Arguments, Object, Value};

/// A loop that has started.
pub struct Loop<'a> {
    node: &'a ForLoop<'a>,
    scope: Rc<Scope<'a>>,
    /// The loop's condition sees these only when they are needed, for the body may change it.
    untested: std::vec::IntoIter<Value>,
    items: Vec<Value>,
    index: usize,
    depth: usize,
    last_changed: Option<Vec<Value>>,
}

impl<'a> Interpreter<'a> {
    /// Runs a loop over `items`. A `recursive` one is `depth` calls deep.
    pub fn run_loop(
        &mut self,
        node: &'a ForLoop<'a>,
        items: &Value,
        depth: usize,
        scope: &Rc<Scope<'a>>,
        out: &mut String,
    ) -> Result<Flow> {
        let items = items.items()?;
        self.spend(2 * (size_of::<Loop>() + size_of_val(items.as_slice())))?;
        let place = self.loops.len();
        self.loops.push(Loop {
            node,
            scope: scope.clone(),
            untested: items.into_iter(),
            items: Vec::new(),
            index: 0,
            depth,
            last_changed: None,
        });
        // As in Jinja2, an iteration that `break` or `continue` cuts short does not count.
        let mut has_iterated = false;
        let mut index = 0;
        while let Some(item) = self.loop_item(place, index)? {
            self.loops[place].index = index;
            let inner = scope.child();
            inner.set("loop", Value::Object(Object::Loop(place)));
            self.assign(&node.target, item, &inner)?;
            match self.run(&node.body, &inner, out)? {
                Flow::Done => has_iterated = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
            index += 1;
        }
        if has_iterated { Ok(Flow::Done) } else { self.run(&node.else_body, &scope.child(), out) }
    }

    fn loop_item(&mut self, place: usize, index: usize) -> Result<Option<Value>> {
        while self.loops[place].items.len() <= index
            && let Some(item) = self.loops[place].untested.next()
        {
            let node = self.loops[place].node;
            if let Some(condition) = &node.filter_expr {
                let inner = self.loops[place].scope.child();
                self.assign(&node.target, item.clone(), &inner)?;
                if !self.eval(condition, &inner)?.is_true() {
                    continue;
                }
            }
            self.loops[place].items.push(item);
        }
        Ok(self.loops[place].items.get(index).cloned())
    }

    /// `loop.name`.
    pub fn loop_attribute(&mut self, place: usize, name: &str) -> Result<Value> {
        let Loop { index, depth, .. } = self.loops[place];
        if matches!(name, "length" | "revindex" | "revindex0") {
            self.loop_item(place, usize::MAX)?;
        }
        let len = self.loops[place].items.len();
        let method = |name| Value::Method(Arc::new(Value::Object(Object::Loop(place))), name);
        Ok(match name {
            "index0" => index.into(),
            "index" => (index + 1).into(),
            "revindex0" => (len - index - 1).into(),
            "revindex" => (len - index).into(),
            "length" => len.into(),
            "depth0" => depth.into(),
            "depth" => (depth + 1).into(),
            "first" => (index == 0).into(),
            "last" => self.loop_item(place, index + 1)?.is_none().into(),
            "previtem" if index > 0 => self.loops[place].items[index - 1].clone(),
            "nextitem" => self.loop_item(place, index + 1)?.unwrap_or_default(),
            "cycle" => method("cycle"),
            "changed" => method("changed"),
            _ => Value::Undefined,
        })
    }

    /// `loop.cycle(…)` or `loop.changed(…)`.
    pub fn loop_method(&mut self, place: usize, name: &str, values: Vec<Value>) -> Result<Value> {
        let state = &mut self.loops[place];
        if name == "cycle" {
            let turn = state.index.checked_rem(values.len()).context("it needs values")?;
            return Ok(values[turn].clone());
        }
        let has_changed = state.last_changed.as_ref() != Some(&values);
        let size = size_of_val(values.as_slice());
        state.last_changed = Some(values);
        self.spend(size)?;
        Ok(has_changed.into())
    }

    /// `loop(items)`.
    pub fn recurse(&mut self, place: usize, arguments: Arguments) -> Result<Value> {
        let [items] = arguments.bind(["iterable"])?;
        let Loop { node, depth, .. } = self.loops[place];
        ensure!(node.recursive, "a loop that calls itself must be marked `recursive`");
        let scope = self.loops[place].scope.clone();
        let mut out = String::new();
        self.run_loop(node, items.required()?, depth + 1, &scope, &mut out)?;
        Ok(out.into())
    }
}
