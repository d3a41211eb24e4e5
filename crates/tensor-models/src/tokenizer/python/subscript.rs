//! Python's indices and slices.

use anyhow::{Result, bail, ensure};

use super::{Kind, Value};

impl Value {
    /// `self[key]`, where Python has it.
    pub fn item(&self, key: &Self) -> Option<Self> {
        let place = |len: usize| {
            let index = key.as_int()?;
            usize::try_from(if index < 0 { index + len as i128 } else { index }).ok()
        };
        match self {
            Self::Str(text) | Self::Markup(text) => {
                let letter = text.chars().nth(place(text.chars().count())?)?;
                Some(self.with_text(&letter.to_string()))
            }
            Self::Seq(seq) if has_indices(seq.kind) => {
                seq.items.get(place(seq.items.len())?).cloned()
            }
            Self::Dict(dict) => dict.entries.get(key).cloned(),
            _ => None,
        }
    }

    /// `self[start:stop:step]`.
    pub fn slice(&self, bounds: [Option<i128>; 3]) -> Result<Self> {
        match self {
            Self::Str(text) | Self::Markup(text) => {
                let letters: Vec<char> = text.chars().collect();
                Ok(self.with_text(&pick(&letters, bounds)?.collect::<String>()))
            }
            Self::Seq(seq) if has_indices(seq.kind) => {
                Self::seq(seq.kind, pick(&seq.items, bounds)?.cloned())
            }
            _ => bail!("cannot slice {}", self.describe()),
        }
    }

    /// The numbers of Python's `range`, whose step is not 0.
    pub fn range(start: i128, stop: i128, step: i128) -> impl Iterator<Item = i128> {
        std::iter::successors(Some(start), move |at| at.checked_add(step))
            .take_while(move |at| if step > 0 { *at < stop } else { *at > stop })
    }
}

fn has_indices(kind: Kind) -> bool {
    matches!(kind, Kind::List | Kind::Tuple | Kind::Range)
}

fn pick<T>(items: &[T], bounds: [Option<i128>; 3]) -> Result<impl Iterator<Item = &T>> {
    let [start, stop, step] = bounds;
    let step = step.unwrap_or(1);
    ensure!(step != 0, "a slice's step is 0");
    let len = items.len() as i128;
    let (first, last) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let place = |index: i128| {
        let index = if index < 0 { index + len } else { index };
        index.clamp(first.min(last), first.max(last))
    };
    let places = Value::range(start.map_or(first, place), stop.map_or(last, place), step);
    Ok(places.map(|place| &items[place as usize]))
}
