//! What did not fit when a module was loaded, and the line that says so.

use std::collections::BTreeSet;
use std::fmt;

use tensor_core::Error;

/// The bytes of an error that its lists may take, so that the remedy after them is not cut off.
const LISTS_LIMIT: usize = 1300;
const MAX_SUGGESTIONS: usize = 3;
/// These bound the search for near names, whatever a file holds.
const MAX_SEARCHES: usize = 16;
const MAX_CANDIDATES: usize = 4096;
const MAX_NAME_LEN: usize = 200;
/// The least similarity, from 0 to 1, of a name that is suggested.
const NEAR: f64 = 0.6;

/// What [`Module::load_state_dict_with`](crate::Module::load_state_dict_with) did not load. It prints
/// as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The parameters for which nothing is stored. They keep their values.
    pub missing: Vec<String>,
    /// The stored tensors, once renamed, for which there is no parameter.
    pub unexpected: Vec<String>,
    /// The parameters that are stored in another shape. They keep their values.
    pub mismatched: Vec<ShapeMismatch>,
    suggestions: Vec<String>,
}

/// A parameter whose stored tensor has another shape.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShapeMismatch {
    /// The parameter's name.
    pub name: String,
    /// The stored tensor's shape.
    pub stored: Vec<usize>,
    /// The parameter's shape.
    pub expected: Vec<usize>,
}

/// A name and a shape.
type Unmatched = (String, Vec<usize>);

impl LoadReport {
    pub(super) fn new(
        missing: Vec<Unmatched>,
        unexpected: Vec<Unmatched>,
        mismatched: Vec<ShapeMismatch>,
    ) -> Self {
        let names = |list: Vec<Unmatched>| list.into_iter().map(|(name, _)| name).collect();
        let suggestions = suggest(&missing, &unexpected);
        Self { missing: names(missing), unexpected: names(unexpected), mismatched, suggestions }
    }

    /// Whether everything fitted.
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty() && self.mismatched.is_empty()
    }

    pub(super) fn to_error(&self) -> Error {
        Error::invalid(format!(
            "it does not fit the module: {}; change the module, or give LoadOptions that rename or \
             ignore these, or that are not strict",
            self.summary(LISTS_LIMIT)
        ))
    }

    /// Lists that take more than `limit` bytes together end with a count of what is left out.
    fn summary(&self, limit: usize) -> String {
        let mismatched = self.mismatched.iter().map(|ShapeMismatch { name, stored, expected }| {
            format!("{name} is {stored:?} and should be {expected:?}")
        });
        let mut lists = vec![
            ("missing", fold_layers(self.missing.iter().cloned())),
            ("unexpected", fold_layers(self.unexpected.iter().cloned())),
            ("mismatched", fold_layers(mismatched)),
        ];
        lists.retain(|(_, items)| !items.is_empty());
        let bytes =
            |items: &[(String, usize)]| items.iter().map(|it| it.0.len() + 2).sum::<usize>();
        let fits = lists.iter().map(|(_, items)| bytes(items)).sum::<usize>() <= limit;
        let each = if fits { limit } else { limit / lists.len() };

        let mut clauses = Vec::new();
        for (kind, items) in &lists {
            let mut shown = Vec::new();
            let mut used = 0;
            let mut left_out = 0;
            for (text, count) in items {
                used += text.len() + 2;
                if used <= each {
                    shown.push(text.clone());
                } else {
                    left_out += count;
                }
            }
            if left_out > 0 {
                shown.push(format!("and {left_out} more"));
            }
            clauses.push(format!("{kind}: {}", shown.join(", ")));
        }
        clauses.extend(self.suggestions.iter().cloned());
        clauses.join("; ").replace(char::is_control, " ")
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("every tensor fits");
        }
        f.write_str(&self.summary(usize::MAX))
    }
}

/// A name's first number, which is its layer's, with what comes before and after it.
fn split_at_layer(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for word in name.split('.') {
        if let Ok(layer) = word.parse() {
            return Some((&name[..start], layer, &name[start + word.len()..]));
        }
        start += word.len() + 1;
    }
    None
}

/// Writes what differs only in its layer as one item, such as `layers.{0-5}.bias`. Each item comes
/// with the number of tensors that it stands for.
fn fold_layers(texts: impl Iterator<Item = String>) -> Vec<(String, usize)> {
    let texts = Vec::from_iter(texts);
    let mut items = Vec::new();
    let mut layered = Vec::new();
    for text in &texts {
        match split_at_layer(text) {
            Some((before, layer, after)) => layered.push((before, after, layer, text)),
            None => items.push((text.clone(), 1)),
        }
    }
    layered.sort_unstable();
    for run in layered.chunk_by(|a, b| a.0 == b.0 && a.1 == b.1 && b.2 - a.2 == 1) {
        match run {
            [(before, after, first, _), .., (.., last, _)] => {
                items.push((format!("{before}{{{first}-{last}}}{after}"), run.len()));
            }
            _ => items.extend(run.iter().map(|(.., text)| (text.to_string(), 1))),
        }
    }
    items
}

/// For some of the `missing`, the nearest name among the `unexpected` of the same shape.
fn suggest(missing: &[Unmatched], unexpected: &[Unmatched]) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let is_first_layer = |(name, _): &&Unmatched| match split_at_layer(name) {
        Some((before, _, after)) => seen.insert(format!("{before}{after}")),
        None => true,
    };
    let mut suggestions = Vec::new();
    for (name, shape) in missing.iter().filter(is_first_layer).take(MAX_SEARCHES) {
        let candidates = unexpected
            .iter()
            .filter(|(other, other_shape)| other_shape == shape && other.len() <= MAX_NAME_LEN)
            .map(|(other, _)| other)
            .take(MAX_CANDIDATES);
        let mut prefixes = candidates.clone().filter_map(|other| other.strip_suffix(name));
        if let Some(prefix) = prefixes.find(|prefix| prefix.ends_with('.')) {
            return vec![format!("try strip_prefix({prefix:?})")];
        }
        let nearest = candidates
            .map(|other| (strsim::normalized_levenshtein(name, other), other))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((_, other)) = nearest.filter(|(similarity, _)| *similarity >= NEAR) {
            suggestions.push(format!("{name} may be stored as {other}"));
        }
        if suggestions.len() == MAX_SUGGESTIONS {
            break;
        }
    }
    suggestions
}
