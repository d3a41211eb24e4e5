//! Builds the tokenizer that transformers' `AutoTokenizer` builds from a folder.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use super::python;
use super::settings::{Settings, object};
use crate::files;

/// A folder's tokenizer, and the settings that it was built by.
pub fn read(folder: &Path) -> Result<(Tokenizer, Settings)> {
    let config = object(&folder.join("tokenizer_config.json"))?;
    ensure!(
        config.get("fast_tokenizer_files").is_none(),
        "\"fast_tokenizer_files\" in tokenizer_config.json is not supported; \
         remove it, and save the newest of those files as tokenizer.json"
    );
    let mut path = folder.join("tokenizer.json");
    let has_file = path.exists();
    let mut file = Value::Object(files::optional_json::<Map<_, _>>(&path)?);
    let class = Class::pick(&object(&folder.join("config.json"))?, &config, &file)?;
    if !has_file {
        file["model"] = read_vocab_and_merges(folder, class)?;
        path = folder.join("vocab.json or merges.txt");
    }
    if !file["model"].is_object() {
        return Err(files::damaged(&path, "it has no model"));
    }
    let mut settings = Settings::read(folder, &config, class, has_file.then_some(&file))?;
    let scores = file.as_object_mut().and_then(|file| file.remove("scores")).unwrap_or_default();
    settings.scores = serde_json::from_value(scores).map_err(|e| files::damaged(&path, e))?;

    class.rebuild(&mut file, &settings)?;
    if class != Class::Generic {
        file["added_tokens"] = json!([]);
    }
    // A prompt that is too long is refused, and never silently cut.
    file["truncation"] = Value::Null;
    file["padding"] = Value::Null;
    let mut tokenizer = Tokenizer::deserialize(&file).map_err(|e| files::damaged(&path, e))?;

    let tokens = tokens_to_add(&tokenizer, &settings);
    tokenizer.add_tokens(tokens).map_err(|e| files::damaged(&path, e))?;
    tokenizer.set_encode_special_tokens(settings.is_on("split_special_tokens"));
    if tokenizer.get_post_processor().is_none()
        || matches!(class, Class::CodeLlama | Class::GptNeoX | Class::Bert)
    {
        let processor = post_processor(&tokenizer, &settings);
        tokenizer.with_post_processor(Some(processor.map_err(|e| anyhow!(e))?));
    }
    Ok((tokenizer, settings))
}

/// The model of a tokenizer that is saved in the older way.
fn read_vocab_and_merges(folder: &Path, class: Class) -> Result<Value> {
    let vocab = folder.join("vocab.json");
    if !class.reads_vocab_file() || !vocab.exists() {
        let others = ["tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json"];
        let folder_name = folder.display();
        match others.iter().find(|name| folder.join(name).exists()) {
            Some(other) => bail!(
                "{folder_name} has no tokenizer.json, and {other} in its place is not supported \
                 for this model; make one with transformers' AutoTokenizer and save_pretrained"
            ),
            None => bail!("{folder_name} has no tokenizer.json; copy the model's tokenizer there"),
        }
    }
    let merges = files::text(&folder.join("merges.txt"))?;
    // The tokenizer skips the line that names the format's version.
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty()).collect();
    Ok(json!({ "vocab": files::json::<Value>(&vocab)?, "merges": merges }))
}

/// Those that the vocabulary lacks get their ids in this order. Of two alike, the last has its flags.
fn tokens_to_add(tokenizer: &Tokenizer, settings: &Settings) -> Vec<AddedToken> {
    let in_file = tokenizer.get_added_vocabulary().get_vocab().keys();
    let known: HashSet<_> = in_file.chain(settings.added.values().map(|it| &it.content)).collect();
    let special = || settings.named.values().chain(&settings.extra);
    let mut tokens = Vec::new();
    for token in settings.added.values().chain(special().filter(|it| !known.contains(&it.content)))
    {
        let mut token = token.clone();
        token.is_special |= settings.named.values().any(|it| it.content == token.content);
        tokens.push(token.to_added());
    }
    if settings.class == Class::Qwen2 {
        tokens.extend(special().map(|token| AddedToken::from(&token.content, true)));
    }
    tokens
}

/// One that follows `add_bos_token` and `add_eos_token`, or that puts BERT's tokens around a text.
fn post_processor(
    tokenizer: &Tokenizer,
    settings: &Settings,
) -> tokenizers::Result<TemplateProcessing> {
    let mut pieces = vec!["$A"];
    let mut special = Vec::new();
    let is_bert = settings.class == Class::Bert;
    let [first, last] =
        if is_bert { ["cls_token", "sep_token"] } else { ["bos_token", "eos_token"] };
    for (name, is_first) in [(first, true), (last, false)] {
        let is_asked = settings.get(&format!("add_{name}")).map(python::Value::is_true);
        if (is_bert || is_asked.unwrap_or(is_first && settings.class == Class::CodeLlama))
            && let Some(token) = settings.token(name)
            && let Some(id) = tokenizer.token_to_id(token)
        {
            pieces.insert(if is_first { 0 } else { pieces.len() }, name);
            special.push(SpecialToken::new(name.into(), vec![id], vec![token.into()])?);
        }
    }
    Ok(TemplateProcessing::builder().try_single(pieces)?.special_tokens(special).build()?)
}
