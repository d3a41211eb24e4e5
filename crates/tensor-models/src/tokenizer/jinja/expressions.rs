//! What stands between `{{` and `}}`.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use minijinja::machinery::ast::{
    BinOp, BinOpKind, CompareOpKind, Expr, List, Spanned, UnaryOpKind,
};
use minijinja::value::ValueKind;

use super::{Interpreter, Scope};
use crate::tokenizer::python::{Kind, Object, Operator, Value};

impl<'a> Interpreter<'a> {
    /// The value of an expression.
    pub fn eval(&mut self, expr: &'a Expr<'a>, scope: &Rc<Scope<'a>>) -> Result<Value> {
        self.line = expr.span().end_line;
        self.nested(|this| this.expression(expr, scope))
    }

    fn expression(&mut self, expr: &'a Expr<'a>, scope: &Rc<Scope<'a>>) -> Result<Value> {
        match expr {
            Expr::Var(variable) => Ok(scope.get(variable.id)),
            Expr::Const(literal) => self.keep(constant(&literal.value)?),
            Expr::List(list) => {
                let kind = self.kind_of(list);
                let list = Value::try_seq(kind, list.items.iter().map(|it| self.eval(it, scope)))?;
                self.keep(list)
            }
            Expr::Map(map) => {
                let mut entries = Vec::new();
                for (key, value) in map.keys.iter().zip(&map.values) {
                    entries.push((self.eval(key, scope)?, self.eval(value, scope)?));
                }
                self.keep(Value::dict(entries)?)
            }
            Expr::UnaryOp(unary) => {
                let value = self.eval(&unary.expr, scope)?;
                match unary.op {
                    UnaryOpKind::Not => Ok((!value.is_true()).into()),
                    UnaryOpKind::Neg => value.negate(),
                }
            }
            Expr::BinOp(binary) => self.binary(binary, scope),
            Expr::Compare(chain) => {
                let mut left = self.eval(&chain.expr, scope)?;
                for link in &chain.ops {
                    let right = self.eval(&link.expr, scope)?;
                    if !self.apply(comparison(&link.op), &left, &right)?.is_true() {
                        return Ok(false.into());
                    }
                    left = right;
                }
                Ok(true.into())
            }
            Expr::IfExpr(choice) => {
                let holds = self.eval(&choice.test_expr, scope)?.is_true();
                let chosen =
                    if holds { Some(&choice.true_expr) } else { choice.false_expr.as_ref() };
                chosen.map_or(Ok(Value::Undefined), |it| self.eval(it, scope))
            }
            Expr::Filter(filter) => {
                let value = self.eval(filter.expr.as_ref().context("nothing to filter")?, scope)?;
                let arguments = self.arguments(&filter.args, scope)?;
                self.filter(filter.name, &value, arguments)
            }
            Expr::Test(test) => {
                let value = self.eval(&test.expr, scope)?;
                let arguments = self.arguments(&test.args, scope)?;
                Ok(self.test(test.name, &value, arguments)?.into())
            }
            Expr::GetAttr(_) | Expr::GetItem(_) | Expr::Slice(_) | Expr::Call(_) => {
                let mut is_negated = false;
                let value = self.postfix(expr, &mut is_negated, scope)?;
                if is_negated { value.negate() } else { Ok(value) }
            }
        }
    }

    /// The parser gives a list for a tuple too, so the source has to tell.
    fn kind_of(&self, list: &Spanned<List>) -> Kind {
        let start = list.span().start_offset;
        // The span of `a, [b]` starts at its second item.
        let has_all = list.items.first().is_none_or(|first| first.span().end_offset > start);
        let is_list = has_all && self.source[start as usize..].starts_with('[');
        if is_list { Kind::List } else { Kind::Tuple }
    }

    /// A chain of attributes, subscripts and calls. The parser reads `-a.b` as `(-a).b`, so a
    /// minus at its start is left to the caller.
    fn postfix(
        &mut self,
        expr: &'a Expr<'a>,
        is_negated: &mut bool,
        scope: &Rc<Scope<'a>>,
    ) -> Result<Value> {
        let mut operand =
            |this: &mut Self, expr| this.nested(|this| this.postfix(expr, is_negated, scope));
        match expr {
            Expr::GetAttr(access) => {
                let value = operand(self, &access.expr)?;
                let attribute = self.attribute(&value, access.name)?;
                Ok(attribute.or_else(|| value.item(&access.name.into())).unwrap_or_default())
            }
            Expr::GetItem(access) => {
                let value = operand(self, &access.expr)?;
                let key = self.eval(&access.subscript_expr, scope)?;
                self.item(&value, &key)
            }
            Expr::Slice(slice) => {
                let value = operand(self, &slice.expr)?;
                let mut bounds = [None; 3];
                for (bound, expr) in bounds.iter_mut().zip([&slice.start, &slice.stop, &slice.step])
                {
                    let Some(expr) = expr else { continue };
                    let index = self.eval(expr, scope)?;
                    *bound = index.as_int();
                    ensure!(bound.is_some() || index == Value::None, "a slice takes integers");
                }
                self.spend(value.as_str().map_or(0, str::len) / 4)?;
                self.keep(value.slice(bounds)?)
            }
            Expr::Call(call) => {
                let callee = operand(self, &call.expr)?;
                let name = match &call.expr {
                    Expr::Var(variable) => variable.id,
                    Expr::GetAttr(access) => access.name,
                    _ => "()",
                };
                ensure!(callee != Value::Undefined, "`{name}` is not supported, or not defined");
                let arguments = self.arguments(&call.args, scope)?;
                self.call(&callee, arguments)
            }
            Expr::UnaryOp(unary) if matches!(unary.op, UnaryOpKind::Neg) => {
                *is_negated = true;
                self.eval(&unary.expr, scope)
            }
            _ => self.eval(expr, scope),
        }
    }

    /// Python's attribute of that name.
    pub fn attribute(&mut self, value: &Value, name: &str) -> Result<Option<Value>> {
        ensure!(*value != Value::Undefined, "cannot read `{name}` of an undefined value");
        Ok(match value {
            Value::Object(Object::Namespace(place)) => {
                self.namespaces[*place].get(&name.into()).cloned()
            }
            Value::Object(Object::Loop(place)) => Some(self.loop_attribute(*place, name)?),
            Value::Object(Object::Function("dict")) if name == "fromkeys" => {
                Some(Value::Method(Arc::new(value.clone()), "fromkeys"))
            }
            _ => value.attribute(name),
        })
    }

    /// `value[key]`, which is the attribute of that name where there is no such item.
    pub fn item(&mut self, value: &Value, key: &Value) -> Result<Value> {
        self.read(key.size() + value.as_str().map_or(0, str::len))?;
        if let Some(item) = value.item(key) {
            return Ok(item);
        }
        if let Some(name) = key.as_str() {
            return Ok(self.attribute(value, name)?.unwrap_or_default());
        }
        ensure!(*value != Value::Undefined, "cannot read an item of an undefined value");
        Ok(Value::Undefined)
    }

    fn binary(&mut self, binary: &'a BinOp<'a>, scope: &Rc<Scope<'a>>) -> Result<Value> {
        let left = self.eval(&binary.left, scope)?;
        let operator = match binary.op {
            BinOpKind::ScAnd if left.is_true() => return self.eval(&binary.right, scope),
            BinOpKind::ScOr if !left.is_true() => return self.eval(&binary.right, scope),
            BinOpKind::ScAnd | BinOpKind::ScOr => return Ok(left),
            BinOpKind::Eq => Operator::Eq,
            BinOpKind::Ne => Operator::Ne,
            BinOpKind::Lt => Operator::Lt,
            BinOpKind::Lte => Operator::Le,
            BinOpKind::Gt => Operator::Gt,
            BinOpKind::Gte => Operator::Ge,
            BinOpKind::In => Operator::In,
            BinOpKind::Add => Operator::Add,
            BinOpKind::Sub => Operator::Sub,
            BinOpKind::Mul => Operator::Mul,
            BinOpKind::Div => Operator::Div,
            BinOpKind::FloorDiv => Operator::FloorDiv,
            BinOpKind::Rem => Operator::Rem,
            BinOpKind::Pow => Operator::Pow,
            BinOpKind::Concat => Operator::Concat,
        };
        let right = self.eval(&binary.right, scope)?;
        let result = self.apply(operator, &left, &right);
        self.release(left);
        self.release(right);
        result
    }

    /// An operator's result, paid for.
    pub fn apply(&mut self, operator: Operator, left: &Value, right: &Value) -> Result<Value> {
        self.read(left.size() + right.size())?;
        self.keep(operator.apply(left, right)?)
    }
}

fn comparison(kind: &CompareOpKind) -> Operator {
    match kind {
        CompareOpKind::Eq => Operator::Eq,
        CompareOpKind::Ne => Operator::Ne,
        CompareOpKind::Lt => Operator::Lt,
        CompareOpKind::Lte => Operator::Le,
        CompareOpKind::Gt => Operator::Gt,
        CompareOpKind::Gte => Operator::Ge,
        CompareOpKind::In => Operator::In,
        CompareOpKind::NotIn => Operator::NotIn,
    }
}

fn constant(literal: &minijinja::Value) -> Result<Value> {
    Ok(match literal.kind() {
        ValueKind::Bool => literal.is_true().into(),
        ValueKind::Number if literal.is_integer() => Value::Int(literal.clone().try_into()?),
        ValueKind::Number => Value::Float(literal.clone().try_into()?),
        _ => literal.as_str().map_or(Value::None, Value::from),
    })
}
