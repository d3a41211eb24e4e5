//! The tags of a template.

use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use minijinja::machinery::ast::{Expr, Stmt};

use super::{Interpreter, Scope};
use crate::tokenizer::python::{Object, Value, check_size};

/// How a block ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Done,
    Break,
    Continue,
}

impl<'a> Interpreter<'a> {
    /// Runs a block, and adds its text to `out`.
    pub fn run(
        &mut self,
        block: &'a [Stmt<'a>],
        scope: &Rc<Scope<'a>>,
        out: &mut String,
    ) -> Result<Flow> {
        for statement in block {
            let flow = self.nested(|this| this.statement(statement, scope, out))?;
            if flow != Flow::Done {
                return Ok(flow);
            }
        }
        Ok(Flow::Done)
    }

    fn statement(
        &mut self,
        statement: &'a Stmt<'a>,
        scope: &Rc<Scope<'a>>,
        out: &mut String,
    ) -> Result<Flow> {
        match statement {
            Stmt::Template(template) => return self.run(&template.children, scope, out),
            Stmt::EmitRaw(text) => self.write(text.raw, out)?,
            Stmt::EmitExpr(emit) => {
                let value = self.eval(&emit.expr, scope)?;
                self.write(&value.to_str()?, out)?;
                self.release(value);
            }
            Stmt::IfCond(branch) => {
                let holds = self.eval(&branch.expr, scope)?.is_true();
                let body = if holds { &branch.true_body } else { &branch.false_body };
                return self.run(body, scope, out);
            }
            Stmt::ForLoop(node) => {
                let items = self.eval(&node.iter, scope)?;
                return self.run_loop(node, &items, 0, scope, out);
            }
            Stmt::Break(_) => return Ok(Flow::Break),
            Stmt::Continue(_) => return Ok(Flow::Continue),
            Stmt::Set(set) => {
                let value = self.eval(&set.expr, scope)?;
                self.assign(&set.target, value, scope)?;
            }
            Stmt::WithBlock(with) => {
                let inner = scope.child();
                for (target, expr) in &with.assignments {
                    let value = self.eval(expr, scope)?;
                    self.assign(target, value, &inner)?;
                }
                return self.run(&with.body, &inner, out);
            }
            Stmt::SetBlock(set) => {
                let mut text = String::new();
                let flow = self.run(&set.body, &scope.child(), &mut text)?;
                if flow == Flow::Done {
                    let value = self.filter_block(set.filter.as_ref(), text, scope)?;
                    self.assign(&set.target, value, scope)?;
                }
                return Ok(flow);
            }
            Stmt::FilterBlock(block) => {
                let mut text = String::new();
                let flow = self.run(&block.body, &scope.child(), &mut text)?;
                if flow == Flow::Done {
                    let value = self.filter_block(Some(&block.filter), text, scope)?;
                    self.write(&value.to_str()?, out)?;
                }
                return Ok(flow);
            }
            Stmt::Macro(node) => {
                scope.set(node.name, self.define_macro(node, scope)?);
            }
            Stmt::CallBlock(block) => {
                let callee = self.eval(&block.call.expr, scope)?;
                let mut arguments = self.arguments(&block.call.args, scope)?;
                let caller = self.define_macro(&block.macro_decl, scope)?;
                arguments.named.insert("caller".into(), caller);
                let value = self.call(&callee, arguments)?;
                self.write(&value.to_str()?, out)?;
            }
            Stmt::Block(block) => return self.run(&block.body, &scope.child(), out),
            Stmt::AutoEscape(_) => bail!("the tag `autoescape` is not supported"),
            Stmt::Do(_) => bail!("the tag `do` is not supported"),
            Stmt::Extends(_) | Stmt::Include(_) | Stmt::Import(_) | Stmt::FromImport(_) => {
                bail!("it cannot load another template")
            }
        }
        Ok(Flow::Done)
    }

    fn write(&mut self, text: &str, out: &mut String) -> Result<()> {
        check_size(out.len() + text.len())?;
        out.push_str(text);
        self.spend(text.len())
    }

    /// Sends a block's text through a chain of filters, whose innermost has no operand.
    fn filter_block(
        &mut self,
        chain: Option<&'a Expr<'a>>,
        text: String,
        scope: &Rc<Scope<'a>>,
    ) -> Result<Value> {
        let Some(Expr::Filter(filter)) = chain else { return Ok(text.into()) };
        let value = self.nested(|this| this.filter_block(filter.expr.as_ref(), text, scope))?;
        let arguments = self.arguments(&filter.args, scope)?;
        self.filter(filter.name, &value, arguments)
    }

    /// Sets a variable, an attribute of a namespace, or each of several.
    pub fn assign(
        &mut self,
        target: &'a Expr<'a>,
        value: Value,
        scope: &Rc<Scope<'a>>,
    ) -> Result<()> {
        let replaced = match target {
            Expr::Var(variable) => scope.set(variable.id, value),
            Expr::GetAttr(attribute) => {
                let Value::Object(Object::Namespace(place)) = self.eval(&attribute.expr, scope)?
                else {
                    bail!("cannot set `{}` of what is no namespace", attribute.name);
                };
                self.namespaces[place].insert(attribute.name.into(), value)
            }
            Expr::List(targets) => {
                let count = targets.items.len();
                let items = value.take(count + 1)?;
                ensure!(items.len() == count, "cannot unpack {} into {count}", value.describe());
                for (target, item) in targets.items.iter().zip(items) {
                    self.nested(|this| this.assign(target, item, scope))?;
                }
                None
            }
            _ => bail!("cannot assign to a {}", target.description()),
        };
        if let Some(replaced) = replaced {
            self.release(replaced);
        }
        Ok(())
    }
}
