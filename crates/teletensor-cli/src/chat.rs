//! `teletensor run`: one answer, or a chat.

mod answer;
mod interrupt;
mod session;

use std::io::IsTerminal;

use anyhow::{Result, bail, ensure};
use teletensor::models::{Chat, CompletionOptions, LanguageModel, Message, Prompt, Refusal};
use tensor_program::{AnswerFlags, ModelFlags, has_piped_input, log, read_piped};

use self::interrupt::Interrupt;
use crate::loader::{self, ModelName, Models};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder, a GGUF file, a checkpoint that the server publishes, or a Hugging Face ID or ID:QUANT
    model: String,
    /// What to ask; what is piped in goes before it [default: in a terminal, a chat]
    prompt: Option<String>,
    /// A system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue each prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens of an answer [default: all that fit in the context]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// Have a model that reasons, such as Qwen3, answer at once
    #[arg(long, conflicts_with = "raw")]
    no_think: bool,
    #[command(flatten, next_help_heading = "Model")]
    load: ModelFlags,
    #[command(flatten, next_help_heading = "Sampling")]
    sampling: AnswerFlags,
}

impl Arguments {
    /// What is piped in, and then the prompt.
    fn question(&self) -> Result<Option<String>> {
        Ok(match (has_piped_input(), &self.prompt) {
            (Some(false), prompt) => prompt.clone(),
            (Some(true), Some(prompt)) => Some(format!("{}\n\n{prompt}", read_piped()?)),
            (Some(true), None) => Some(read_piped()?),
            (None, Some(prompt)) => {
                log("Nothing was piped in within a second, so the prompt alone is asked.");
                Some(prompt.clone())
            }
            (None, None) => {
                log("Waiting for the prompt on standard input.");
                Some(read_piped()?)
            }
        })
    }

    /// The chat before its first turn.
    fn empty_chat(&self) -> Result<Chat> {
        let mut chat = Chat::new(self.system.iter().map(Message::system));
        if self.no_think {
            chat.set_variable("enable_thinking", "false")?;
        }
        Ok(chat)
    }

    fn is_raw(&self, model: &LanguageModel) -> bool {
        self.raw || !model.tokenizer().has_chat_template()
    }

    /// Without a template, only the last message counts.
    fn prompt(&self, model: &LanguageModel, chat: &Chat) -> Result<Prompt, Refusal> {
        match chat.messages.last().filter(|_| self.is_raw(model)) {
            Some(last) => model.text_prompt(&last.content),
            None => model.chat_prompt(chat),
        }
    }

    fn options(&self, model: &LanguageModel) -> Result<CompletionOptions> {
        let mut config = model.generation_config(self.sampling.is_sampled())?;
        self.sampling.override_config(&mut config);
        let mut options = CompletionOptions::new(config);
        options.seed = self.sampling.seed;
        options.max_tokens = self.max_tokens.map_or(options.max_tokens, |most| most as usize);
        Ok(options)
    }
}

pub fn run(arguments: &Arguments, out: &mut Output) -> Result<()> {
    let question = arguments.question()?;
    match &question {
        Some(question) => {
            ensure!(!question.trim().is_empty(), "the prompt is empty; give some text")
        }
        None if std::io::stdin().is_terminal() => {}
        None => bail!("there is no prompt; give one after the model, or pipe it in"),
    }
    let name = ModelName::new(&arguments.model);
    let options = arguments.load.load_options().max_batch(1);
    let (_thread, mut loader) = loader::start(&arguments.load, move |devices| {
        let model =
            LanguageModel::from_pretrained_on(&name.find(devices)?.name, devices, &options)?;
        Ok(Models { language: Some(model), embedding: None })
    })?;
    // Until a chat has begun, Ctrl+C ends the process.
    let uncaught = Interrupt::default();
    let models = answer::wait_for_models(&mut loader, &uncaught)?;
    let model = answer::language_model(&models)?;
    ensure!(
        arguments.system.is_none() || !arguments.is_raw(model),
        "the model has no chat template, and so takes no system prompt; leave out --system"
    );
    let options = arguments.options(model)?;
    let Some(question) = question else {
        if arguments.is_raw(model) {
            log("There is no chat template, so each line is continued by itself.");
        }
        drop(models);
        return session::run(arguments, &options, loader, out);
    };
    let mut chat = arguments.empty_chat()?;
    chat.messages.push(Message::user(question));
    let prompt = arguments.prompt(model, &chat)?;
    answer::show(model, &prompt, &options, &mut loader, &uncaught, out)?;
    Ok(())
}
