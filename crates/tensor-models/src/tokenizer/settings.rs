//! `tokenizer_config.json`, with the older files that add to it, merged as transformers does.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use tokenizers::AddedToken;

use super::class::Class;
use super::python::{Kind, Value};
use crate::files;

const CONFIG: &str = "tokenizer_config.json";
const EXTRA: &str = "extra_special_tokens";
/// The older name of [`EXTRA`].
const ADDITIONAL: &str = "additional_special_tokens";
/// Those that are missing from the vocabulary get their ids in this order.
const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A tokenizer's settings, and its added tokens.
#[derive(Default)]
pub struct Settings {
    pub class: Class,
    values: IndexMap<String, Value>,
    /// `bos_token` and its like, which templates use.
    pub named: IndexMap<String, Token>,
    /// Special tokens without a name.
    pub extra: Vec<Token>,
    /// Tokens by the ids that the files give them, which decide only their order.
    pub added: BTreeMap<u32, Token>,
    /// Each token's score, for SentencePiece from a GGUF file.
    pub scores: Option<Vec<f32>>,
}

/// A token as the settings have it: a string, or an object with flags.
#[derive(Clone)]
pub struct Token {
    pub content: String,
    flags: Value,
    pub is_special: bool,
}

impl Token {
    fn parse(value: &Value) -> Option<Self> {
        if let Some(content) = value.as_str() {
            return Some(Self { content: content.into(), flags: Value::None, is_special: true });
        }
        Some(Self {
            content: value.get("content")?.as_str()?.into(),
            flags: value.clone(),
            is_special: value.get("special").is_some_and(Value::is_true),
        })
    }

    /// The same, for the tokenizer.
    pub fn to_added(&self) -> AddedToken {
        let flag = |name| self.flags.get(name).map(Value::is_true);
        AddedToken::from(&self.content, self.is_special)
            .single_word(flag("single_word") == Some(true))
            .lstrip(flag("lstrip") == Some(true))
            .rstrip(flag("rstrip") == Some(true))
            .normalized(flag("normalized").unwrap_or(!self.is_special))
    }
}

impl Settings {
    /// Merges `config` with the folder's other files. `file` is `tokenizer.json`, if there is one.
    pub fn read(
        folder: &Path,
        config: &Value,
        class: Class,
        file: Option<&serde_json::Value>,
    ) -> Result<Self> {
        let mut settings = Self { class, values: entries(config), ..Self::default() };
        if file.is_some() {
            // That file's post-processor says which tokens go around a text.
            settings.values.retain(|name, _| !matches!(&**name, "add_bos_token" | "add_eos_token"));
        }
        if !settings.is_on(EXTRA)
            && let Some(tokens) = settings.values.shift_remove(ADDITIONAL)
        {
            settings.values.insert(EXTRA.into(), tokens);
        }
        // The model's own names are set aside first, so the older files do not replace them.
        let mut own = IndexMap::new();
        own.extend(
            settings
                .values
                .extract_if(.., |name, value| is_own_token(name) && value.as_str().is_some()),
        );
        own.extend(settings.take_named_extra());

        if let Some(decoder) = settings.values.get("added_tokens_decoder") {
            for (id, token) in entries(decoder) {
                let (id, token) = id.parse().ok().zip(Token::parse(&token)).ok_or_else(|| {
                    files::damaged(&folder.join(CONFIG), format!("the added token {id:?} is none"))
                })?;
                settings.added.insert(id, token);
            }
        } else {
            settings.merge_token_map(&object(&folder.join("special_tokens_map.json"))?)?;
            own.extend(settings.take_named_extra());
            settings.merge_added_tokens(&folder.join("added_tokens.json"))?;
            for token in file.and_then(|it| it["added_tokens"].as_array()).into_iter().flatten() {
                let id = token["id"].as_u64().and_then(|id| id.try_into().ok());
                settings
                    .added
                    .extend(id.zip(Token::parse(&serde_json::from_value(token.clone())?)));
            }
        }

        let padding = file.and_then(|it| it["padding"]["pad_token"].as_str());
        for (name, token) in class.default_tokens().into_iter().chain([("pad_token", padding)]) {
            settings.values.entry(name.into()).or_insert(token.map_or(Value::None, Value::from));
        }
        settings.collect_special(own).map_err(|e| files::damaged(&folder.join(CONFIG), e))?;
        Ok(settings)
    }

    /// A setting, unless it is missing or `null`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !matches!(value, Value::None))
    }

    /// Whether a setting is there, and true.
    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(Value::is_true)
    }

    /// The text of the special token of that name.
    pub fn token(&self, name: &str) -> Option<&str> {
        self.named.get(name).map(|token| token.content.as_str())
    }

    /// Extra tokens are a list, or else a dict of the model's own names.
    fn take_named_extra(&mut self) -> IndexMap<String, Value> {
        let is_named = self.get(EXTRA).is_some_and(|it| it.as_dict().is_some());
        let named = if is_named { self.values.shift_remove(EXTRA) } else { None };
        entries(&named.unwrap_or_default())
    }

    fn merge_token_map(&mut self, map: &Value) -> Result<()> {
        let made_special = |token: Value| match token.as_dict() {
            Some(flags) => {
                Value::dict(flags.clone().into_iter().chain([("special".into(), true.into())]))
            }
            None => Ok(token),
        };
        for (name, value) in entries(map) {
            let value = match (name == EXTRA, value.as_seq(Kind::List)) {
                (true, Some(tokens)) => {
                    let known = self.list(EXTRA).iter().cloned().map(Ok);
                    Value::try_seq(
                        Kind::List,
                        known.chain(tokens.iter().cloned().map(made_special)),
                    )?
                }
                (true, None) => value,
                (false, _) => made_special(value)?,
            };
            self.values.insert(name, value);
        }
        Ok(())
    }

    fn merge_added_tokens(&mut self, path: &Path) -> Result<()> {
        let named = STANDARD_TOKENS.iter().filter_map(|name| self.get(name));
        // transformers has not yet read the config's objects as tokens at this point.
        let special = named.chain(self.list(EXTRA)).filter(|it| it.get("__type").is_none());
        let special: Vec<_> = special.filter_map(Token::parse).collect();
        for (content, id) in files::optional_json::<BTreeMap<String, u32>>(path)? {
            let is_special = special.iter().any(|token| token.content == content);
            self.added.insert(id, Token { content, flags: Value::None, is_special });
        }
        Ok(())
    }

    fn collect_special(&mut self, own: IndexMap<String, Value>) -> Result<()> {
        let mut named = IndexMap::new();
        for name in STANDARD_TOKENS {
            if let Some(value) = self.get(name) {
                let token = Token::parse(value).with_context(|| format!("{name:?} is no token"))?;
                named.insert(name.to_owned(), token);
            }
        }
        // `add_bos_token` has such a name too, and is no token.
        for (name, value) in self.values.iter().filter(|(name, _)| is_own_token(name)).chain(&own) {
            named.extend(Token::parse(value).map(|token| (name.clone(), token)));
        }
        self.named = named;
        let list = if self.values.contains_key(EXTRA) { EXTRA } else { ADDITIONAL };
        let extra: Option<_> = self.list(list).iter().map(Token::parse).collect();
        self.extra = extra.with_context(|| format!("{list:?} holds what is no token"))?;
        Ok(())
    }

    /// A setting that is a list.
    pub fn list(&self, name: &str) -> &[Value] {
        self.get(name).and_then(|it| it.as_seq(Kind::List)).unwrap_or_default()
    }
}

/// The JSON object in a file that a model need not have.
pub fn object(path: &Path) -> Result<Value> {
    match files::optional_json(path)? {
        value @ (Value::Undefined | Value::Dict(_)) => Ok(value),
        other => Err(files::damaged(path, format!("it holds {}", other.describe()))),
    }
}

fn is_own_token(name: &str) -> bool {
    name.ends_with("_token") && !STANDARD_TOKENS.contains(&name)
}

fn entries(object: &Value) -> IndexMap<String, Value> {
    let entries = object.as_dict().into_iter().flatten();
    entries.filter_map(|(name, value)| Some((name.as_str()?.into(), value.clone()))).collect()
}
