//! `teletensor api`: an OpenAI-style endpoint.

mod body;
mod choices;
mod completions;
mod connections;
mod credentials;
mod embeddings;
mod error;
mod fields;
mod guard;
mod messages;
mod metrics;
mod routes;
mod write_timeout;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use teletensor::Device;
use teletensor::models::{EmbeddingModel, LanguageModel, LoadOptions, Placement};
use tensor_program::{ModelFlags, SamplingFlags};
use tensor_server::{is_beyond_loopback, port};
use tokio::sync::watch;

use self::routes::Endpoint;
use crate::loader::{self, Found, Loader, LoaderThread, ModelName, Models, State};
use crate::serve::{log, origins, output, tls};

/// How long running requests may go on after SIGTERM. Container runtimes wait for 10 s.
const DRAIN_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder, a GGUF file, a checkpoint that the server publishes, or a Hugging Face ID or ID:QUANT
    model: String,
    /// What requests call the model [default: MODEL]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// An encoder for /v1/embeddings, beside MODEL, on the first device
    #[arg(long, value_name = "MODEL")]
    embedding_model: Option<String>,
    /// Where to take requests; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: String,
    #[command(flatten)]
    tls: tls::TlsFlags,
    #[command(flatten)]
    origins: origins::OriginFlags,
    #[command(flatten, next_help_heading = "Model")]
    load: ModelFlags,
    /// The most tokens of KV cache, for all requests together [default: it grows while memory lasts]
    #[arg(long, value_name = "N", value_parser = count())]
    cache_tokens: Option<usize>,
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count())]
    max_batch: usize,
    /// The most requests that wait for their turn; any more get status 429
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count())]
    max_queue: usize,
    #[command(flatten, next_help_heading = "Sampling, where a request does not say")]
    sampling: SamplingFlags,
    #[command(flatten, next_help_heading = "Log")]
    log: log::Log,
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::from(1..=u64::from(u32::MAX))
}

impl Arguments {
    fn model_name(&self) -> &str {
        self.model_name.as_deref().unwrap_or(&self.model)
    }

    fn start_loading(&self) -> Result<(LoaderThread, Loader)> {
        let mut options =
            self.load.load_options().max_batch(self.max_batch).max_queue(self.max_queue);
        if let Some(tokens) = self.cache_tokens {
            options = options.cache_tokens(tokens);
        }
        let model = ModelName::new(&self.model);
        let encoder = self.embedding_model.as_deref().map(ModelName::new);
        loader::start(&self.load, move |devices| load(&model, encoder.as_ref(), devices, &options))
    }
}

fn load(
    model: &ModelName,
    encoder: Option<&ModelName>,
    devices: &[Device],
    options: &LoadOptions,
) -> Result<Models> {
    let Found { name: model, is_encoder } = model.find(devices)?;
    if *is_encoder {
        ensure!(encoder.is_none(), "{model} is an encoder itself; leave out --embedding-model");
        let embedding = EmbeddingModel::from_pretrained_on(model, devices, options)?;
        return Ok(Models { language: None, embedding: Some(embedding) });
    }
    // The layers are split by the memory that is left, so the encoder goes first.
    let load_encoder = |encoder: &ModelName| {
        let name = &encoder.find(&devices[..1])?.name;
        anyhow::Ok(EmbeddingModel::from_pretrained_on(
            name,
            &devices[..1],
            &LoadOptions::default(),
        )?)
    };
    let embedding = encoder.map(load_encoder).transpose().context("--embedding-model")?;
    let language = LanguageModel::from_pretrained_on(model, devices, options)?;
    for Placement { device, layers } in language.placements() {
        tracing::info!("layers {layers:?} on {device}");
    }
    Ok(Models { language: Some(language), embedding })
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let log = arguments.log.start()?;
    // Each connection takes a file, and macOS starts a process with a limit of 256.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    // One thread moves the bytes. What takes long runs on others.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let loader_thread = runtime.block_on(serve(arguments, &log));
    // Requests hold the models, so they end first.
    runtime.shutdown_timeout(Duration::from_secs(1));
    loader_thread.map(drop)
}

/// Serves until a signal comes.
async fn serve(arguments: &Arguments, log: &log::Started) -> Result<LoaderThread> {
    // Whatever can be refused is refused before the model is loaded.
    let (key, key_hint) = credentials::key()?;
    let guard = guard::Guard::new(key, arguments.origins.allowed()?);
    let certificate = arguments.tls.certificate(is_beyond_loopback(&arguments.listen))?;
    let (address, listener) = port::listen(&arguments.listen).await?;
    let scheme = if certificate.is_some() { "https" } else { "http" };
    let mut text =
        format!("OPENAI_BASE_URL={scheme}://{}/v1\n{key_hint}", port::reachable(address));
    if certificate.is_some() && arguments.tls.tls_cert.is_none() {
        text += &credentials::certificate_hint()?;
    }
    let mut signals = Signals::catch().context("cannot catch signals")?;

    let (loader_thread, mut loader) = arguments.start_loading()?;
    let router = routes::router(Arc::new(Endpoint::new(arguments, guard, loader.clone())));
    // Each connection holds a receiver, so the sender knows when the last has ended.
    let (stop, stopping) = watch::channel(false);
    let announce = async {
        let state = loader.wait_for(|state| !matches!(state, State::Loading)).await;
        if let State::Ended(cause) = &*state.context("loading the model has failed")? {
            bail!(cause.clone());
        }
        log.flush();
        output::print(text)?;
        while loader.changed().await.is_ok() {}
        bail!("loading the model again has failed")
    };
    let drains = tokio::select! {
        failure = announce => return failure,
        () = connections::accept(listener, certificate, router, stopping) => false,
        drains = signals.next() => drains,
    };
    tracing::info!("shutting down");
    stop.send_replace(true);
    if drains {
        tokio::select! {
            _ = tokio::time::timeout(DRAIN_TIME, stop.closed()) => {}
            _ = signals.next() => {}
        }
    }
    Ok(loader_thread)
}

/// Ctrl+C, and SIGTERM or Ctrl+Break.
#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);
#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    fn catch() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    fn catch() -> std::io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?))
    }

    /// Waits for one, and says whether it lets running requests finish.
    async fn next(&mut self) -> bool {
        tokio::select! {
            _ = self.0.recv() => false,
            _ = self.1.recv() => true,
        }
    }
}
