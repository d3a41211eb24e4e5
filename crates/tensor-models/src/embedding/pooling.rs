//! How a text's hidden states become one vector, as the files of sentence-transformers or a GGUF's
//! metadata say.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tensor_core::{DType, Tensor};

use crate::fields::Fields;
use crate::files;
use crate::hub::{ENCODER_CONFIG, MODULES, PROMPTS_CONFIG, pooling_config};
use crate::source::Source;
use crate::tokenizer::Tokenizer;

#[derive(Clone, Copy, Debug)]
pub(super) enum Pooling {
    Mean,
    Cls,
    Max,
    Last,
}

impl Pooling {
    pub fn read(source: &Source, tokenizer: &Tokenizer) -> Result<Self> {
        let folder = source.folder();
        if let Some(metadata) = source.gguf_metadata() {
            Self::of_gguf(metadata)
        } else if folder.join(MODULES).exists() {
            check_modules(folder)?;
            check_preprocessing(folder, tokenizer)?;
            let path = pooling_config(folder);
            Self::of_config(&Fields::read(&path)?).with_context(|| path.display().to_string())
        } else {
            Ok(Self::Mean)
        }
    }

    fn of_gguf(metadata: &Fields) -> Result<Self> {
        Ok(match metadata.get::<u32>("bert.pooling_type")? {
            // With 0, the file leaves the pooling to its reader.
            None | Some(0 | 1) => Self::Mean,
            Some(2) => Self::Cls,
            Some(3) => Self::Last,
            Some(4) => bail!("bert.pooling_type is 4, a reranker's; give an embedding model"),
            Some(other) => bail!("bert.pooling_type {other} is not supported; 0 to 3 are"),
        })
    }

    fn of_config(json: &Fields) -> Result<Self> {
        let mut modes: Vec<String> = json.list("pooling_mode")?;
        if modes.is_empty() {
            let flags = json.iter().filter(|(key, _)| json.is_on(key));
            modes.extend(
                flags.filter_map(|(key, _)| Some(key.strip_prefix("pooling_mode_")?.into())),
            );
        }
        let [mode] = &modes[..] else {
            bail!("it has the pooling modes {modes:?}, and only one is supported");
        };
        Ok(match mode.as_str() {
            // Once they are normalized, a sum over the root of the length is the mean.
            "mean" | "mean_tokens" | "mean_sqrt_len_tokens" => Self::Mean,
            "cls" | "cls_token" => Self::Cls,
            "max" | "max_tokens" => Self::Max,
            "lasttoken" => Self::Last,
            other => {
                bail!(
                    "the pooling mode {other:?} is not supported; mean, cls, max and lasttoken are"
                )
            }
        })
    }

    /// `[batch, tokens, hidden]` to `[batch, hidden]`. `mask` is false at the padding, on the right.
    pub fn apply(self, hidden: &Tensor, mask: &Tensor) -> tensor_core::Result<Tensor> {
        let padding = mask.logical_not()?.unsqueeze(2)?;
        let lengths = |dtype| mask.to_dtype(dtype)?.sum_dim(1, true);
        match self {
            Self::Mean => {
                hidden.masked_fill(&padding, 0.0)?.sum_dim(1, false)?.div(&lengths(DType::F32)?)
            }
            Self::Cls => hidden.select(1, 0),
            Self::Max => hidden.masked_fill(&padding, f64::NEG_INFINITY)?.max_dim(1, false),
            Self::Last => {
                let last = lengths(DType::I32)?.sub(1)?.unsqueeze(2)?;
                hidden.gather(1, &last.expand([hidden.size(0)?, 1, hidden.size(2)?])?)?.squeeze(1)
            }
        }
    }
}

fn check_modules(folder: &Path) -> Result<()> {
    let path = folder.join(MODULES);
    for module in files::json::<Vec<Fields>>(&path)? {
        let class: String = module.require("type").with_context(|| path.display().to_string())?;
        // Its releases keep the same classes in different packages.
        let name =
            class.strip_prefix("sentence_transformers.").and_then(|it| it.rsplit('.').next());
        ensure!(
            matches!(name, Some("Transformer" | "Pooling" | "Normalize")),
            "{}: the module {class:?} is not supported; Transformer, Pooling and Normalize are",
            path.display()
        );
    }
    Ok(())
}

/// Refuses the settings with which sentence-transformers changes a text before it is tokenized.
fn check_preprocessing(folder: &Path, tokenizer: &Tokenizer) -> Result<()> {
    let path = folder.join(ENCODER_CONFIG);
    ensure!(
        !files::optional_json::<Fields>(&path)?.is_on("do_lower_case")
            || tokenizer.encode("A")? == tokenizer.encode("a")?,
        "{}: do_lower_case is not supported with a cased tokenizer; remove it, and give texts in lower case",
        path.display()
    );
    let path = folder.join(PROMPTS_CONFIG);
    ensure!(
        !files::optional_json::<Fields>(&path)?.is_on("default_prompt_name"),
        "{}: default_prompt_name is not supported; remove it, and put that prompt before each text",
        path.display()
    );
    Ok(())
}
