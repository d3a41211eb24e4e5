//! Which methods a value has, and those of lists and dicts.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::{Arguments, Kind, Value, strings};

// Those that are not implemented are listed too: `x.title is defined` must hold for a string.
const OF_STR: &str = "capitalize casefold center count encode endswith expandtabs find format \
    format_map index isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric \
    isprintable isspace istitle isupper join ljust lower lstrip maketrans partition removeprefix \
    removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines startswith \
    strip swapcase title translate upper zfill";
const OF_DICT: &str = "copy fromkeys get items keys values";
const OF_LIST: &str = "copy count index";
const OF_TUPLE: &str = "count index";

impl Value {
    /// Python's attribute of that name. The sandbox hides the methods that would change a dict.
    pub fn attribute(&self, name: &str) -> Option<Self> {
        let methods = match self {
            Self::Str(_) | Self::Markup(_) => OF_STR,
            Self::Dict(_)
                if matches!(name, "clear" | "pop" | "popitem" | "setdefault" | "update") =>
            {
                return Some(Self::Undefined);
            }
            Self::Dict(_) => OF_DICT,
            Self::Seq(seq) if seq.kind == Kind::List => OF_LIST,
            Self::Seq(seq) if matches!(seq.kind, Kind::Tuple | Kind::Range) => OF_TUPLE,
            _ => return None,
        };
        let name = methods.split(' ').find(|method| *method == name)?;
        Some(Self::Method(Arc::new(self.clone()), name))
    }

    /// Calls its method of that name.
    pub fn call_method(&self, name: &str, arguments: Arguments) -> Result<Self> {
        match (self, name) {
            (Self::Str(text), _) => strings::call(text, name, arguments),
            // These would escape their arguments.
            (Self::Markup(_), "format" | "join" | "replace") => {
                bail!("it is not supported on a safe string")
            }
            (Self::Markup(text), _) => Ok(match strings::call(text, name, arguments)? {
                Self::Str(text) => Self::Markup(text),
                Self::Seq(parts) => {
                    let texts = parts.items.iter().filter_map(Self::as_str);
                    Self::seq(parts.kind, texts.map(|part| self.with_text(part)))?
                }
                other => other,
            }),
            (_, "copy") => Ok(self.clone()),
            (_, "fromkeys") => {
                let [keys, value] = arguments.bind(["iterable", "value"])?;
                let value = value.given.unwrap_or(Self::None);
                Self::dict(keys.required()?.items()?.into_iter().map(|key| (key, value.clone())))
            }
            (Self::Dict(_), "get") => {
                let [key, default] = arguments.bind(["key", "default"])?;
                Ok(self.item(key.required()?).or(default.given).unwrap_or(Self::None))
            }
            (Self::Dict(dict), "keys") => {
                Self::seq(Kind::View("dict_keys"), dict.entries.keys().cloned())
            }
            (Self::Dict(dict), "values") => {
                Self::seq(Kind::View("dict_values"), dict.entries.values().cloned())
            }
            (Self::Dict(_), "items") => self.pairs(Kind::View("dict_items")),
            (Self::Seq(seq), "count") => {
                let [item] = arguments.bind(["value"])?;
                let item = item.required()?;
                Ok(seq.items.iter().filter(|it| *it == item).count().into())
            }
            (Self::Seq(seq), "index") => {
                let [item] = arguments.bind(["value"])?;
                let item = item.required()?;
                Ok(seq.items.iter().position(|it| it == item).context("it is not there")?.into())
            }
            _ => bail!("it is not supported"),
        }
    }

    /// A dict's entries, each as a tuple.
    pub fn pairs(&self, kind: Kind) -> Result<Self> {
        let entries = self.as_dict().with_context(|| format!("{} is no dict", self.describe()))?;
        let pair =
            |(key, value): (&Self, &Self)| Self::seq(Kind::Tuple, [key, value].map(Self::clone));
        Self::try_seq(kind, entries.iter().map(pair))
    }

    /// A string of `text`, which is safe if this value is.
    pub fn with_text(&self, text: &str) -> Self {
        match self {
            Self::Markup(_) => Self::Markup(text.into()),
            _ => text.into(),
        }
    }
}
