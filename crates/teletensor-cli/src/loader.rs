//! Keeps models loaded: when a session is lost, it connects and loads them again.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use teletensor::models::unstable::Source;
use teletensor::models::{EmbeddingModel, LanguageModel};
use teletensor::{ConnectionState, ConnectionWatch, Device};
use tensor_program::{ModelFlags, open_devices};
use tokio::sync::watch;

/// How often the sessions are looked at.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A link that is back within this time only delays its requests.
const LINK_PATIENCE: Duration = Duration::from_secs(3);
/// The pause before the next attempt to load doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// How long the command's end waits for the models to be freed. They may still be loading.
const UNLOAD_TIME: Duration = Duration::from_secs(1);

/// What is loaded.
pub struct Models {
    pub language: Option<LanguageModel>,
    pub embedding: Option<EmbeddingModel>,
}

/// A model that is looked up once, so that a load after a restart gets the same commit of it.
pub struct ModelName {
    given: String,
    found: OnceLock<Found>,
}

pub struct Found {
    /// What loads it.
    pub name: String,
    pub is_encoder: bool,
}

impl ModelName {
    pub fn new(given: &str) -> Self {
        Self { given: given.into(), found: OnceLock::new() }
    }

    pub fn find(&self, devices: &[Device]) -> Result<&Found> {
        if let Some(found) = self.found.get() {
            return Ok(found);
        }
        let source = Source::find(&self.given, devices)?;
        let name = source.path().unwrap_or(&self.given).into();
        let is_encoder = source.is_encoder()?;
        Ok(self.found.get_or_init(|| Found { name, is_encoder }))
    }
}

#[derive(Clone)]
pub enum State {
    /// For the first time.
    Loading,
    Ready(Arc<Models>),
    /// For this cause, until a link is back or the models are loaded again.
    Down(String),
    /// For good: the first load has failed, or the command is ending.
    Ended(String),
}

/// The state of the models, as it changes.
pub type Loader = watch::Receiver<State>;

/// Dropping it frees the models. Their sessions so end, where a server would keep their memory for
/// its grace period.
pub struct LoaderThread {
    stop: Option<Sender<()>>,
    ended: Receiver<()>,
}

impl Drop for LoaderThread {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.ended.recv_timeout(UNLOAD_TIME);
    }
}

/// Sleeps for `time`. False if the thread is to end.
fn sleep(stop: &Receiver<()>, time: Duration) -> bool {
    stop.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
}

/// Loads models on the devices of `flags`, or else on this machine's best, in the background.
pub fn start(
    flags: &ModelFlags,
    load: impl Fn(&[Device]) -> Result<Models> + Send + 'static,
) -> Result<(LoaderThread, Loader)> {
    let flags = flags.clone();
    let connect_and_load = move || {
        let mut devices = open_devices(&flags.devices, flags.token_file.as_deref())?;
        if devices.is_empty() {
            devices.push(Device::from_env()?);
        }
        let mut links = Vec::new();
        for device in &devices {
            if let Some(watch) = device.watch_connection()? {
                links.push(Link { name: format!("{device:.48}"), watch, down_since: None });
            }
        }
        Ok((Arc::new(load(&devices)?), links))
    };
    let (state, loader) = watch::channel(State::Loading);
    let (stop, stopped) = crossbeam_channel::bounded(0);
    let (alive, ended) = crossbeam_channel::bounded(0);
    std::thread::Builder::new().name("tt-loader".into()).spawn(move || {
        let _alive: Sender<()> = alive;
        let cause = keep_loaded(&state, &stopped, connect_and_load);
        state.send_replace(State::Ended(cause));
    })?;
    Ok((LoaderThread { stop: Some(stop), ended }, loader))
}

/// Gives why it has ended.
fn keep_loaded(
    state: &watch::Sender<State>,
    stop: &Receiver<()>,
    load: impl Fn() -> Result<(Arc<Models>, Vec<Link>)>,
) -> String {
    let [first_pause, longest_pause] = PAUSES;
    let mut pause = first_pause;
    loop {
        let is_first = matches!(*state.borrow(), State::Loading);
        match load() {
            Ok((models, links)) => {
                pause = first_pause;
                watch_until_lost(state, stop, &models, links);
            }
            Err(error) if is_first => return format!("{error:#}"),
            Err(error) => {
                set_down(state, format!("{error:#}"));
                pause = longest_pause.min(2 * pause);
            }
        }
        if !sleep(stop, pause) {
            return "the command is ending".into();
        }
    }
}

fn watch_until_lost(
    state: &watch::Sender<State>,
    stop: &Receiver<()>,
    models: &Arc<Models>,
    mut links: Vec<Link>,
) {
    loop {
        let failure = models.language.as_ref().and_then(LanguageModel::failure);
        let lost = links.iter().find_map(Link::loss).or(failure.map(|error| error.to_string()));
        if let Some(cause) = lost {
            return set_down(state, cause);
        }
        // Each link is asked, so that each knows since when it is down.
        let outage = links.iter_mut().filter_map(Link::outage).min();
        let is_ready = matches!(*state.borrow(), State::Ready(_));
        match outage {
            Some(cause) => set_down(state, cause),
            None if is_ready => {}
            None => {
                tracing::info!("the model is ready");
                state.send_replace(State::Ready(models.clone()));
            }
        }
        if !sleep(stop, CHECK_EVERY) {
            return;
        }
    }
}

fn set_down(state: &watch::Sender<State>, cause: String) {
    if !matches!(&*state.borrow(), State::Down(known) if *known == cause) {
        tracing::warn!(cause, "the model is unavailable, until its devices are back");
        state.send_replace(State::Down(cause));
    }
}

/// The link to a server.
struct Link {
    name: String,
    watch: ConnectionWatch,
    down_since: Option<Instant>,
}

impl Link {
    /// Why the session is of no more use. A server that drains waits for its sessions to end, so
    /// this one ends with the requests that it has.
    fn loss(&self) -> Option<String> {
        match self.watch.state() {
            ConnectionState::Ended(error) => Some(error.to_string()),
            ConnectionState::Draining { .. } => {
                Some(format!("{}: the server is shutting down", self.name))
            }
            _ => None,
        }
    }

    /// Why the link is down, once it has been for a while.
    fn outage(&mut self) -> Option<String> {
        let ConnectionState::Reconnecting { cause, .. } = self.watch.state() else {
            self.down_since = None;
            return None;
        };
        let down_for = self.down_since.get_or_insert_with(Instant::now).elapsed();
        (down_for >= LINK_PATIENCE).then(|| format!("{}: {cause}", self.name))
    }
}
