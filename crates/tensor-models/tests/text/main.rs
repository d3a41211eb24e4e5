//! Tokenizers, chat templates and streaming, beside transformers on the same files.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod chats;
mod folders;
mod reference;
mod refusals;
mod stream;
mod templates;
mod tokenizer_files;
