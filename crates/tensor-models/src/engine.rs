//! Serves many requests at once, from a thread of its own.

mod blocks;
mod memory;
mod pace;
mod request;
mod scheduler;
mod sequence;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tensor_core::{Error, ErrorKind, Result};
use tensor_platform::block_on;

pub(crate) use self::request::capacity;
pub use self::request::{Finish, Refusal, Request, Token, Tokens};
use self::scheduler::Scheduler;
use self::sequence::Sequence;
use crate::model::Model;

/// How long a cache that a crowd of requests has made large outlives them.
const SHRINK_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The most tokens of one text.
    pub context: usize,
    pub max_batch: usize,
    pub max_queue: usize,
    pub block_len: usize,
    /// The most tokens that the cache grows to, and those that the devices are known to have room for.
    pub cache_tokens: usize,
    pub assured_tokens: usize,
}

/// What a [`LanguageModel`](crate::LanguageModel) is doing, and has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests in the batch.
    pub running: usize,
    /// Those that wait for a place in it, or for room in the KV cache.
    pub waiting: usize,
    /// The tokens of the cache's blocks that running requests hold.
    pub cache_tokens_used: usize,
    /// The tokens of all of its blocks.
    pub cache_tokens: usize,
    /// The tokens of all prompts.
    pub prompt_tokens: u64,
    /// Those of them that the cache had already.
    pub cached_prompt_tokens: u64,
    /// The tokens of all answers.
    pub generated_tokens: u64,
    /// The passes through the model.
    pub steps: u64,
    /// How often a request gave its blocks to an older one, and started again later.
    pub preemptions: u64,
}

pub(crate) enum Command {
    Add(Box<Sequence>),
    /// A request is cancelled.
    Wake,
    Stop,
}

#[derive(Debug, Default)]
struct Status {
    stats: EngineStats,
    failure: Option<Error>,
}

#[derive(Debug)]
pub(crate) struct Engine {
    pub model: Arc<Model>,
    pub limits: Limits,
    commands: UnboundedSender<Command>,
    status: Arc<Mutex<Status>>,
    /// Each request that has not ended has a clone. The lock makes counting them and adding one a whole.
    places: Mutex<Arc<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    pub fn start(model: Model, limits: Limits) -> Result<Self> {
        let model = Arc::new(model);
        let status = Arc::<Mutex<Status>>::default();
        let (commands, mut inbox) = mpsc::unbounded();
        let work = {
            let (model, status) = (model.clone(), status.clone());
            move || {
                let Err(error) = serve(&model, limits, &mut inbox, &status) else { return };
                status.lock().failure.get_or_insert(error.clone());
                inbox.close();
                while let Ok(command) = inbox.try_recv() {
                    if let Command::Add(sequence) = command {
                        sequence.end(Err(error.clone()));
                    }
                }
            }
        };
        let thread = std::thread::Builder::new().name("teletensor-engine".into()).spawn(work);
        let thread =
            thread.map_err(|e| Error::new(ErrorKind::Io, format!("no thread starts: {e}")))?;
        Ok(Self { model, limits, commands, status, places: Mutex::default(), thread: Some(thread) })
    }

    pub fn submit(&self, request: Request) -> Result<Tokens, Refusal> {
        let (mut sequence, mut tokens) = Sequence::new(request, &self.model, self.limits.context)?;
        if let Some(error) = self.failure() {
            return Err(Refusal::Unavailable(error));
        }
        {
            let places = self.places.lock();
            let most = self.limits.max_batch.saturating_add(self.limits.max_queue);
            if Arc::strong_count(&places) > most {
                return Err(Refusal::QueueFull);
            }
            sequence.place = Some(places.clone());
        }
        tokens.engine = Some(self.commands.clone());
        // If the thread has just ended, the sequence tells its client so as it is dropped.
        let _ = self.commands.unbounded_send(Command::Add(Box::new(sequence)));
        Ok(tokens)
    }

    pub fn stats(&self) -> EngineStats {
        self.status.lock().stats
    }

    pub fn failure(&self) -> Option<Error> {
        let stopped = || Error::new(ErrorKind::Internal, "the model's thread has ended");
        let failure = self.status.lock().failure.clone();
        failure.or_else(|| self.lost_session()).or_else(|| self.commands.is_closed().then(stopped))
    }

    /// A session may end while no request is there to notice.
    #[cfg(feature = "remote")]
    fn lost_session(&self) -> Option<Error> {
        self.model.stages.iter().find_map(|stage| match stage.device.watch_connection() {
            Ok(watch) => match watch?.state() {
                tensor_core::ConnectionState::Ended(error) => Some(error),
                _ => None,
            },
            Err(error) => Some(error),
        })
    }

    #[cfg(not(feature = "remote"))]
    fn lost_session(&self) -> Option<Error> {
        None
    }
}

impl Drop for Engine {
    /// The model's memory is free once this returns.
    fn drop(&mut self) {
        let _ = self.commands.unbounded_send(Command::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Runs until it is told to stop, or a session is lost.
fn serve(
    model: &Model,
    limits: Limits,
    inbox: &mut UnboundedReceiver<Command>,
    status: &Mutex<Status>,
) -> Result<()> {
    let mut scheduler = Scheduler::new(model, limits)?;
    let mut turn = |scheduler: &mut Scheduler| {
        let delay = scheduler.advance()?;
        status.lock().stats = scheduler.stats();
        let patience = delay.or(scheduler.can_shrink().then_some(SHRINK_AFTER));
        // All requests that have come are taken in, so that they start in one step.
        let event = poll_fn(|cx| {
            let mut has_news = false;
            while let Poll::Ready(command) = inbox.poll_next_unpin(cx) {
                match command {
                    Some(Command::Add(sequence)) => scheduler.add(*sequence),
                    Some(Command::Wake) => {}
                    Some(Command::Stop) | None => return Poll::Ready(Ok(false)),
                }
                has_news = true;
            }
            match scheduler.poll_read(cx) {
                Poll::Ready(choices) => Poll::Ready(scheduler.receive(choices).map(|()| true)),
                Poll::Pending if has_news => Poll::Ready(Ok(true)),
                Poll::Pending => Poll::Pending,
            }
        });
        block_on(event, patience, "").unwrap_or_else(|_timed_out| {
            if delay.is_none() {
                scheduler.clear();
            }
            Ok(true)
        })
    };
    loop {
        match turn(&mut scheduler) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(error) => {
                // A client that hears of it finds the model failed already.
                status.lock().failure = Some(error.clone());
                scheduler.fail(&error);
                status.lock().stats = scheduler.stats();
                return Err(error);
            }
        }
    }
}

/// Runs one request on this thread, and calls `emit` with each of its tokens.
pub(crate) fn run_alone(
    model: &Model,
    request: Request,
    context: usize,
    mut emit: impl FnMut(Token) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (sequence, mut tokens) = Sequence::new(request, model, context)?;
    let limits = Limits {
        context,
        max_batch: 1,
        max_queue: 0,
        block_len: crate::kv_cache::BLOCK_LEN.min(sequence.capacity),
        cache_tokens: sequence.capacity,
        assured_tokens: sequence.capacity,
    };
    let mut scheduler = Scheduler::new(model, limits)?;
    scheduler.add(sequence);
    loop {
        let delay = scheduler.advance()?;
        let event = poll_fn(|cx| match tokens.poll_next_unpin(cx) {
            Poll::Ready(token) => Poll::Ready(Ok(token)),
            Poll::Pending => scheduler.poll_read(cx).map(Err),
        });
        let Ok(event) = block_on(event, delay, "") else { continue };
        match event {
            Ok(Some(token)) => emit(token?)?,
            Ok(None) => return Ok(()),
            Err(choices) => scheduler.receive(choices)?,
        }
    }
}
