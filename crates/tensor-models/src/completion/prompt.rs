//! What a model is asked: a text to continue, or a chat to answer.

use tensor_core::Error;

use super::parser::Parser;
use super::tools::ToolFormat;
use crate::{Chat, LanguageModel, Refusal};

/// The token ids that a model is to go on from. It comes from [`LanguageModel::chat_prompt`],
/// [`LanguageModel::text_prompt`], or ids.
#[derive(Clone, Debug)]
pub struct Prompt {
    ids: Vec<u32>,
    /// For a chat: the parser at the start of the answer.
    pub(super) parser: Option<Parser>,
}

impl Prompt {
    /// Its token ids.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, parser: None }
    }
}

impl LanguageModel {
    /// `text`, to be continued as it is. One far past the context is refused without being tokenized
    /// whole, so the refusal's count is a lower bound.
    pub fn text_prompt(&self, text: &str) -> Result<Prompt, Refusal> {
        Ok(self.prompt_ids(text, true)?.into())
    }

    /// `chat` in the model's chat template, to be answered by the assistant. Tools are refused unless
    /// the template takes them in Qwen's or Llama 3's format.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Prompt, Refusal> {
        if !chat.tools.is_empty() && !self.takes_tools() {
            return Err(Refusal::Invalid(Error::invalid(
                "the model's chat template takes no tools in Qwen's or Llama 3's format; leave them out",
            )));
        }
        let tools = self.tool_format().filter(|_| !chat.tools.is_empty());
        let text = self.tokenizer().render_chat(chat).map_err(Refusal::Invalid)?;
        // A template writes the special tokens itself.
        Ok(Prompt { ids: self.prompt_ids(&text, false)?, parser: Some(Parser::new(&text, tools)) })
    }

    /// Whether a [`Chat`] with this model may have tools.
    pub fn takes_tools(&self) -> bool {
        self.tool_format().is_some()
    }

    fn tool_format(&self) -> Option<ToolFormat> {
        ToolFormat::of_template(self.tokenizer().tool_template()?)
    }

    fn prompt_ids(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Refusal> {
        let context = self.context();
        let ids = self.tokenizer().encode_up_to(text, add_special, context);
        let ids = ids.map_err(|error| Refusal::Invalid(Error::invalid(error)))?;
        if ids.len() > context {
            return Err(Refusal::TooLong { prompt: ids.len(), context });
        }
        Ok(ids)
    }
}
