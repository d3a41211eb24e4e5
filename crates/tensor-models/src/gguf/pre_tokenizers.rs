//! How llama.cpp cuts a text into words before BPE, by the name in `tokenizer.ggml.pre`.

use anyhow::{Result, bail};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct PreTokenizer {
    /// Each cuts the pieces that those before it have left.
    pub patterns: Vec<String>,
    /// Whether a word that is a token stays whole, whatever the merges would make of it.
    pub ignores_merges: bool,
    /// Whether a text starts with the BOS token, where the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Result<Self> {
        let plain = |patterns: &[&str]| Self {
            patterns: patterns.iter().map(|it| it.to_string()).collect(),
            ignores_merges: false,
            adds_bos: false,
        };
        let tiktoken =
            |pattern: &str| Self { ignores_merges: true, adds_bos: true, ..plain(&[pattern]) };
        Ok(match name {
            "" | "default" => plain(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "gigachat" | "a.x-4.0" | "mellum" | "trillion" => {
                plain(&[GPT2])
            }
            "smollm" | "starcoder" | "refact" | "command-r" | "exaone" | "minerva-7b" => {
                plain(&[DIGIT, GPT2])
            }
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "midm-2.0" => {
                tiktoken(&words(THREE_DIGITS))
            }
            "dbrx" | "smaug-bpe" => plain(&[&words(THREE_DIGITS)]),
            "qwen2" | "deepseek-r1-qwen" | "megrez" | "kormo" | "f2llmv2" | "stablelm2" => {
                plain(&[&words(DIGIT)])
            }
            "tekken" | "pixtral" => tiktoken(&cased_words("", DIGIT)),
            "gpt-4o" | "llama4" | "kanana2" => {
                plain(&[&cased_words(&format!("(?:{CONTRACTION})?"), THREE_DIGITS)])
            }
            "deepseek-coder" => plain(&[
                r"[\r\n]",
                r"\s?\p{L}+",
                r"\s?\p{P}+",
                r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
                DIGIT,
            ]),
            _ => bail!(
                "its pre-tokenizer, {:?}, is not supported; give the model as safetensors",
                format!("{name:.60}")
            ),
        })
    }
}

/// The words of GPT-4's tokenizer and its heirs.
fn words(number: &str) -> String {
    format!(
        r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
    )
}

/// Words that end where a capital follows a small letter. llama.cpp knows only ASCII's cases.
fn cased_words(ending: &str, number: &str) -> String {
    let start = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{L}\p{M}&&[^a-z]]";
    let lower = r"[\p{L}\p{M}&&[^A-Z]]";
    let signs = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
    format!(
        "{start}{upper}*{lower}+{ending}|{start}{upper}+{lower}*{ending}|{number}|{signs}|{SPACES}"
    )
}
