//! What the names of GGUF files say: their shards, and their quantization.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use fancy_regex::Regex;

/// What a repository of several quantizations gives when none is named.
const DEFAULT: &str = "Q4_K_M";
/// The most names in an error.
const LISTED: usize = 40;

/// `UD-` marks Unsloth's own mixes of formats.
static QUANTIZATION: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?i)(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|[A-Z]{2}FP4\w*)(?![a-z0-9])";
    Regex::new(pattern).expect("the pattern is valid")
});

/// `STEM.gguf`, or `STEM-00001-of-00003.gguf`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName<'a> {
    pub stem: &'a str,
    pub shards: Option<u16>,
    extension: &'a str,
}

impl<'a> FileName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, extension) = name.rsplit_once('.')?;
        let number = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
        let sharded = || {
            let (rest, count) = stem.rsplit_once("-of-")?;
            let (stem, index) = rest.rsplit_once('-')?;
            let count = number(count)?;
            (1..=count).contains(&number(index)?).then_some((stem, Some(count)))
        };
        let (stem, shards) = sharded().unwrap_or((stem, None));
        extension.eq_ignore_ascii_case("gguf").then_some(Self { stem, shards, extension })
    }

    /// The names of all of the model's files.
    pub fn files(self) -> impl Iterator<Item = String> {
        let Self { stem, shards, extension } = self;
        (1..=shards.unwrap_or(1)).map(move |index| match shards {
            Some(count) => format!("{stem}-{index:05}-of-{count:05}.{extension}"),
            None => format!("{stem}.{extension}"),
        })
    }

    fn quantization(self) -> Option<&'a str> {
        QUANTIZATION.find_iter(self.stem).map_while(Result::ok).last().map(|it| it.as_str())
    }

    /// Its first file's name, without any folder.
    fn first(self) -> String {
        let name = self.files().next().unwrap_or_default();
        name.rsplit('/').next().unwrap_or_default().to_owned()
    }
}

/// Whether the file only goes with a model: its image encoder, or what it was quantized by.
pub fn is_companion(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    // A model that was quantized by an importance matrix may say so too.
    let is_imatrix = name.contains("imatrix") && !QUANTIZATION.is_match(&name).unwrap_or(false);
    name.contains("mmproj") || is_imatrix
}

/// The models among the files of a repository. One that is there whole and in shards counts once.
pub fn models(names: &[String]) -> Vec<FileName<'_>> {
    let names = names.iter().filter(|name| !is_companion(name));
    let models: BTreeSet<_> = names.filter_map(|name| FileName::parse(name)).collect();
    let mut models = Vec::from_iter(models);
    models.dedup_by_key(|model| model.stem);
    models
}

/// The one of `models` that has the quantization or the file name `wanted`. With none, it is the
/// only one, or else the usual quantization.
pub fn choose<'a>(models: &[FileName<'a>], wanted: Option<&str>) -> Result<FileName<'a>> {
    if let (None, [only]) = (wanted, models) {
        return Ok(*only);
    }
    let wanted = wanted.unwrap_or(DEFAULT);
    let called = |name: &str| {
        let is_called = |model: &FileName| {
            model.quantization().is_some_and(|it| it.eq_ignore_ascii_case(name))
                || model.first().eq_ignore_ascii_case(name)
        };
        Vec::from_iter(models.iter().copied().filter(is_called))
    };
    let mut found = called(wanted);
    if found.is_empty() {
        found = called(&format!("UD-{wanted}"));
    }
    match found[..] {
        [only] => Ok(only),
        [] if models.is_empty() => bail!("it has no GGUF model; leave out the :{wanted}"),
        [] => {
            let label = |it: &FileName| it.quantization().map_or_else(|| it.first(), Into::into);
            let labels: BTreeSet<_> = models.iter().map(label).collect();
            let labels = listed(labels.iter().map(String::as_str));
            bail!("it has no {wanted}; put one of these after a colon: {labels}")
        }
        _ => {
            let files = Vec::from_iter(found.iter().map(|model| model.first()));
            let files = listed(files.iter().map(String::as_str));
            bail!("it has several files of {wanted}; put one of these after the colon: {files}")
        }
    }
}

/// Names from elsewhere, for an error of one line.
pub fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let escaped = |name: &str| format!("{:.100}", name.escape_debug().to_string());
    let mut shown = Vec::from_iter(names.by_ref().take(LISTED).map(escaped));
    shown.extend(names.next().map(|_| "…".into()));
    shown.join(", ")
}
