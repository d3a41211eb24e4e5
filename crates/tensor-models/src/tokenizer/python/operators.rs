//! Python's arithmetic, comparisons and order.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail, ensure};

use super::{Kind, Value, check_size, format};

/// An operator that evaluates both of its sides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Rem,
    Pow,
    Concat,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    In,
    NotIn,
}

impl Operator {
    /// Its result for `a` and `b`.
    pub fn apply(self, a: &Value, b: &Value) -> Result<Value> {
        let is_ordered = |test: fn(Ordering) -> bool| Ok(a.compare(b)?.is_some_and(test).into());
        match (self, a, b) {
            (Self::Eq, ..) => Ok((a == b).into()),
            (Self::Ne, ..) => Ok((a != b).into()),
            (Self::Lt, ..) => is_ordered(Ordering::is_lt),
            (Self::Le, ..) => is_ordered(Ordering::is_le),
            (Self::Gt, ..) => is_ordered(Ordering::is_gt),
            (Self::Ge, ..) => is_ordered(Ordering::is_ge),
            (Self::In, ..) => Ok(b.contains(a)?.into()),
            (Self::NotIn, ..) => Ok((!b.contains(a)?).into()),
            (Self::Concat, ..) | (Self::Add, Value::Str(_), Value::Str(_)) => {
                Ok([a.to_str()?, b.to_str()?].concat().into())
            }
            (Self::Add, ..) if a.as_str().is_some() && b.as_str().is_some() => {
                Ok(Value::Markup([a.escaped()?, b.escaped()?].concat().into()))
            }
            (Self::Add, Value::Seq(a), Value::Seq(b))
                if a.kind == b.kind && matches!(a.kind, Kind::List | Kind::Tuple) =>
            {
                Value::seq(a.kind, a.items.iter().chain(&b.items).cloned())
            }
            (Self::Rem, Value::Str(text), _) => Ok(format::printf(text, b)?.into()),
            (Self::Mul, ..) if a.as_float().is_none() => repeat(a, b),
            (Self::Mul, ..) if b.as_float().is_none() => repeat(b, a),
            _ => self.arithmetic(a, b),
        }
    }

    fn arithmetic(self, a: &Value, b: &Value) -> Result<Value> {
        let (Some(x), Some(y)) = (a.as_float(), b.as_float()) else {
            bail!("cannot calculate with {} and {}", a.describe(), b.describe());
        };
        let divides = matches!(self, Self::Div | Self::FloorDiv | Self::Rem);
        ensure!(!divides || y != 0.0, "division by zero");
        let is_fraction = self == Self::Div || (self == Self::Pow && y < 0.0);
        if let (Some(x), Some(y), false) = (a.as_int(), b.as_int(), is_fraction) {
            return self.on_ints(x, y).map(Value::Int).context("an integer is past 128 bits");
        }
        // Python's remainder has the sign of the divisor.
        let rest = if x % y != 0.0 && (x < 0.0) != (y < 0.0) { x % y + y } else { x % y };
        Ok(Value::Float(match self {
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x * y,
            Self::Div => x / y,
            Self::FloorDiv => ((x - rest) / y).round(),
            Self::Rem => rest.copysign(y),
            _ => x.powf(y),
        }))
    }

    fn on_ints(self, x: i128, y: i128) -> Option<i128> {
        let rounds_down = x.checked_rem(y).is_some_and(|rest| rest != 0) && (x < 0) != (y < 0);
        match self {
            Self::Add => x.checked_add(y),
            Self::Sub => x.checked_sub(y),
            Self::Mul => x.checked_mul(y),
            Self::FloorDiv => Some(x.checked_div(y)? - i128::from(rounds_down)),
            Self::Rem => Some(x.checked_rem(y)? + if rounds_down { y } else { 0 }),
            _ => x.checked_pow(y.try_into().ok()?),
        }
    }
}

fn repeat(value: &Value, times: &Value) -> Result<Value> {
    let refusal = || format!("cannot multiply {} by {}", value.describe(), times.describe());
    let times = times.as_int().with_context(refusal)?.clamp(0, i32::MAX.into()) as usize;
    check_size(value.size().saturating_mul(times))?;
    match value {
        Value::Str(text) | Value::Markup(text) => Ok(value.with_text(&text.repeat(times))),
        Value::Seq(seq) if matches!(seq.kind, Kind::List | Kind::Tuple) => {
            Value::seq(seq.kind, seq.items.iter().cycle().take(seq.items.len() * times).cloned())
        }
        _ => bail!(refusal()),
    }
}

impl Value {
    /// Python's unary minus.
    pub fn negate(&self) -> Result<Self> {
        match self {
            Self::Float(value) => Ok(Self::Float(-value)),
            _ => Operator::Sub.apply(&Self::Int(0), self),
        }
    }

    fn contains(&self, item: &Self) -> Result<bool> {
        match (self, self.as_str().zip(item.as_str())) {
            (_, Some((text, part))) => Ok(text.contains(part)),
            (Self::Str(_) | Self::Markup(_), _) => {
                bail!("cannot look for {} in a string", item.describe())
            }
            (Self::Dict(dict), _) => Ok(dict.entries.contains_key(item)),
            _ => Ok(self.items()?.contains(item)),
        }
    }

    /// Their order, which a NaN does not have.
    pub fn compare(&self, other: &Self) -> Result<Option<Ordering>> {
        if let (Some(a), Some(b)) = (self.as_int(), other.as_int()) {
            return Ok(Some(a.cmp(&b)));
        }
        if let (Some(a), Some(b)) = (self.as_float(), other.as_float()) {
            return Ok(a.partial_cmp(&b));
        }
        if let (Some(a), Some(b)) = (self.as_str(), other.as_str()) {
            return Ok(Some(a.cmp(b)));
        }
        for kind in [Kind::List, Kind::Tuple] {
            if let (Some(a), Some(b)) = (self.as_seq(kind), other.as_seq(kind)) {
                return match a.iter().zip(b).find(|(a, b)| a != b) {
                    Some((a, b)) => a.compare(b),
                    None => Ok(Some(a.len().cmp(&b.len()))),
                };
            }
        }
        bail!("cannot order {} and {}", self.describe(), other.describe())
    }

    /// A stable merge sort by the first of each pair. The standard sort cannot stop at keys that
    /// have no order, and may panic on them.
    pub fn sort_by_key<T>(mut pairs: Vec<(Self, T)>, reverse: bool) -> Result<Vec<(Self, T)>> {
        if pairs.len() < 2 {
            return Ok(pairs);
        }
        let overtakes = if reverse { Ordering::Greater } else { Ordering::Less };
        let right = Self::sort_by_key(pairs.split_off(pairs.len() / 2), reverse)?;
        let mut right = right.into_iter().peekable();
        let mut sorted = Vec::new();
        for pair in Self::sort_by_key(pairs, reverse)? {
            while let Some(next) = right.peek()
                && next.0.compare(&pair.0)? == Some(overtakes)
            {
                sorted.extend(right.next());
            }
            sorted.push(pair);
        }
        sorted.extend(right);
        Ok(sorted)
    }
}
