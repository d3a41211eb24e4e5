//! Python's values as far as chat templates use them, because what a template prints is what
//! Python prints. They cannot be changed, as in the sandbox that transformers runs templates in.

mod arguments;
mod format;
mod json;
mod methods;
mod operators;
mod print;
mod strings;
mod subscript;

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail, ensure};
use indexmap::{IndexMap, IndexSet};

pub use arguments::{Argument, Arguments};
pub use json::JsonStyle;
pub use operators::Operator;
pub use strings::{is_space, lines};

/// The most bytes of one value, with all that it holds.
const MAX_SIZE: usize = 32 << 20;
/// Printing, comparing and dropping recurse this deep. It is also serde_json's limit.
const MAX_DEPTH: usize = 128;

/// A Python value, or Jinja2's stand-in for a missing one.
#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Undefined,
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Arc<str>),
    /// A string that went through `safe` or `escape`. It escapes what is added to it.
    Markup(Arc<str>),
    Seq(Arc<Seq>),
    Dict(Arc<Dict>),
    /// A method, and the value that it is bound to.
    Method(Arc<Value>, &'static str),
    Object(Object),
}

/// What the interpreter keeps, by its name or its place in a table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Object {
    Function(&'static str),
    Macro(usize),
    Namespace(usize),
    Loop(usize),
}

/// The Python type of a [`Seq`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    List,
    Tuple,
    Range,
    /// `dict_keys`, `dict_values` or `dict_items`.
    View(&'static str),
    /// It is true even when empty, has no length, and gives each item once.
    Generator,
}

/// Values in a row.
#[derive(Debug)]
pub struct Seq {
    pub kind: Kind,
    pub items: Vec<Value>,
    /// How many items a generator has given.
    taken: AtomicUsize,
    footprint: Footprint,
}

/// Values by key, in the order of their insertion.
#[derive(Debug)]
pub struct Dict {
    pub entries: IndexMap<Value, Value>,
    footprint: Footprint,
}

#[derive(Clone, Copy, Debug, Default)]
struct Footprint {
    size: usize,
    depth: usize,
}

impl Footprint {
    fn add(&mut self, item: &Value) -> Result<()> {
        let item = item.footprint();
        self.size += item.size + size_of::<Value>();
        self.depth = self.depth.max(item.depth + 1);
        ensure!(self.depth <= MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
        check_size(self.size)
    }
}

/// Refuses to make a value of `size` bytes, if that is too many.
pub fn check_size(size: usize) -> Result<()> {
    ensure!(size <= MAX_SIZE, "a value is larger than {} MiB", MAX_SIZE >> 20);
    Ok(())
}

impl Value {
    /// A sequence of `items`, which may be endless.
    pub fn seq(kind: Kind, items: impl IntoIterator<Item = impl Into<Self>>) -> Result<Self> {
        Self::try_seq(kind, items.into_iter().map(|item| Ok(item.into())))
    }

    /// As [`seq`](Self::seq), for items that can fail.
    pub fn try_seq(kind: Kind, items: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let mut seq =
            Seq { kind, items: Vec::new(), taken: 0.into(), footprint: Footprint::default() };
        for item in items {
            let item = item?;
            seq.footprint.add(&item)?;
            seq.items.push(item);
        }
        Ok(Self::Seq(Arc::new(seq)))
    }

    /// A dict. Of two equal keys, the first gives the place and the last the value.
    pub fn dict(entries: impl IntoIterator<Item = (impl Into<Self>, Self)>) -> Result<Self> {
        let mut dict = Dict { entries: IndexMap::new(), footprint: Footprint::default() };
        for (key, value) in entries {
            let key = key.into();
            dict.footprint.add(&key)?;
            dict.footprint.add(&value)?;
            dict.entries.insert(key, value);
        }
        Ok(Self::Dict(Arc::new(dict)))
    }

    fn footprint(&self) -> Footprint {
        match self {
            Self::Str(text) | Self::Markup(text) => Footprint { size: text.len(), depth: 0 },
            Self::Seq(seq) => seq.footprint,
            Self::Dict(dict) => dict.footprint,
            Self::Method(receiver, _) => receiver.footprint(),
            _ => Footprint::default(),
        }
    }

    /// About how many bytes it takes, with all that it holds.
    pub fn size(&self) -> usize {
        self.footprint().size
    }

    /// Whether dropping it frees its memory.
    pub fn is_unshared(&self) -> bool {
        match self {
            Self::Str(text) | Self::Markup(text) => Arc::strong_count(text) == 1,
            Self::Seq(seq) => Arc::strong_count(seq) == 1,
            Self::Dict(dict) => Arc::strong_count(dict) == 1,
            _ => false,
        }
    }

    /// Python's `bool`.
    pub fn is_true(&self) -> bool {
        match self {
            Self::Undefined | Self::None => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            Self::Str(text) | Self::Markup(text) => !text.is_empty(),
            Self::Seq(seq) => seq.kind == Kind::Generator || !seq.items.is_empty(),
            Self::Dict(dict) => !dict.entries.is_empty(),
            Self::Method(..) | Self::Object(_) => true,
        }
    }

    /// Its text, if it is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    /// Its value, if it is an `int`, as a `bool` is.
    pub fn as_int(&self) -> Option<i128> {
        match self {
            Self::Bool(value) => Some(i128::from(*value)),
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    /// Its value, if it is a number.
    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            _ => self.as_int().map(|value| value as f64),
        }
    }

    /// Its items, if it is a sequence of this kind.
    pub fn as_seq(&self, kind: Kind) -> Option<&[Self]> {
        match self {
            Self::Seq(seq) if seq.kind == kind => Some(&seq.items),
            _ => None,
        }
    }

    /// Its entries, if it is a dict.
    pub fn as_dict(&self) -> Option<&IndexMap<Self, Self>> {
        match self {
            Self::Dict(dict) => Some(&dict.entries),
            _ => None,
        }
    }

    /// What a dict has under `key`, unless that is `None`.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_dict()?.get(&Self::from(key)).filter(|value| !matches!(value, Self::None))
    }

    /// Python's `len`.
    pub fn len(&self) -> Result<usize> {
        Ok(match self {
            Self::Undefined => 0,
            Self::Str(text) | Self::Markup(text) => text.chars().count(),
            Self::Seq(seq) if seq.kind != Kind::Generator => seq.items.len(),
            Self::Dict(dict) => dict.entries.len(),
            _ => bail!("{} has no length", self.describe()),
        })
    }

    /// What a loop over it gives.
    pub fn items(&self) -> Result<Vec<Self>> {
        self.take(usize::MAX)
    }

    /// The first `count` of [`items`](Self::items), or all that there are.
    pub fn take(&self, count: usize) -> Result<Vec<Self>> {
        Ok(match self {
            Self::Undefined => Vec::new(),
            Self::Str(text) | Self::Markup(text) => {
                check_size(text.len().min(count) * size_of::<Self>())?;
                text.chars().take(count).map(Self::from).collect()
            }
            Self::Seq(seq) => {
                let rest = &seq.items[seq.taken.load(Ordering::Relaxed)..];
                let items = rest[..count.min(rest.len())].to_vec();
                if seq.kind == Kind::Generator {
                    seq.taken.fetch_add(items.len(), Ordering::Relaxed);
                }
                items
            }
            Self::Dict(dict) => dict.entries.keys().take(count).cloned().collect(),
            _ => bail!("{} is not iterable", self.describe()),
        })
    }

    /// Its type, for an error.
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Undefined => "an undefined value",
            Self::None => "None",
            Self::Bool(_) => "a bool",
            Self::Int(_) => "an int",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Markup(_) => "a safe string",
            Self::Seq(seq) => match seq.kind {
                Kind::List => "a list",
                Kind::Tuple => "a tuple",
                Kind::Range => "a range",
                Kind::View(_) => "a view of a dict",
                Kind::Generator => "a generator",
            },
            Self::Dict(_) => "a dict",
            Self::Method(..) => "a method",
            Self::Object(Object::Function(_)) => "a function",
            Self::Object(Object::Macro(_)) => "a macro",
            Self::Object(Object::Namespace(_)) => "a namespace",
            Self::Object(Object::Loop(_)) => "a loop",
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undefined, Self::Undefined) | (Self::None, Self::None) => true,
            (Self::Str(a) | Self::Markup(a), Self::Str(b) | Self::Markup(b)) => a == b,
            (Self::Seq(a), Self::Seq(b)) if a.kind == b.kind => match a.kind {
                Kind::Generator | Kind::View("dict_values") => Arc::ptr_eq(a, b),
                Kind::View(_) => {
                    a.items.iter().collect::<IndexSet<_>>()
                        == b.items.iter().collect::<IndexSet<_>>()
                }
                _ => a.items == b.items,
            },
            (Self::Dict(a), Self::Dict(b)) => a.entries == b.entries,
            (Self::Object(a), Self::Object(b)) => a == b,
            (Self::Float(a), b) | (b, Self::Float(a)) => Some(*a) == b.as_float(),
            _ => self.as_int().is_some() && self.as_int() == other.as_int(),
        }
    }
}

// As in Python, a NaN is a key that is never found again.
impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Adding zero makes the two zeros one.
        self.as_float().map(|number| (number + 0.0).to_bits()).hash(state);
        self.as_str().hash(state);
        self.as_seq(Kind::Tuple).hash(state);
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Str(text.into())
    }
}

impl From<char> for Value {
    fn from(letter: char) -> Self {
        letter.to_string().into()
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Int(count as i128)
    }
}
