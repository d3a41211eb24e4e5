//! Autotuning: which of several routines is the fastest on this device, for each class of problem.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tensor_ir::{Error, ErrorKind, Result};

use crate::context::Context;

/// Of the file. One of another version is only a cache, and is replaced.
const VERSION: u32 = 1;
/// Past this many classes, a new one takes its first routine.
const MAX_CLASSES: usize = 4096;
/// A routine is timed up to this often, while that takes less than [`ENOUGH`].
const TRIALS: usize = 5;
const ENOUGH: Duration = Duration::from_millis(20);

#[derive(Default, Deserialize, Serialize)]
struct Saved {
    version: u32,
    device: String,
    /// The fastest routine of each class.
    fastest: BTreeMap<String, String>,
    /// The same where the trials were not fair, so that the next process should repeat them.
    #[serde(skip)]
    provisional: BTreeMap<String, String>,
}

pub struct Tunings {
    path: Option<PathBuf>,
    saved: Mutex<Saved>,
}

fn default_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("teletensor/autotune"))
}

impl Tunings {
    /// What is known of `device`, as this release has found it.
    pub fn open(folder: Option<PathBuf>, device: &str) -> Self {
        let device = format!("{device}, Teletensor {}", env!("CARGO_PKG_VERSION"));
        let mut hasher = DefaultHasher::new();
        device.hash(&mut hasher);
        let path = folder
            .or_else(default_folder)
            .map(|it| it.join(format!("{:016x}.json", hasher.finish())));
        let tunings = Self {
            path,
            saved: Mutex::new(Saved { version: VERSION, device, ..Saved::default() }),
        };
        tunings.merge_file(&mut tunings.saved.lock());
        tunings
    }

    /// Takes in what other processes have found.
    fn merge_file(&self, saved: &mut Saved) {
        let bytes =
            self.path.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        if let Ok(mut file) = serde_json::from_slice::<Saved>(&bytes)
            && (file.version, &file.device) == (VERSION, &saved.device)
        {
            file.fastest.append(&mut saved.fastest);
            saved.fastest = file.fastest;
        }
    }

    fn record(&self, class: String, routine: String, is_kept: bool) {
        let saved = &mut *self.saved.lock();
        if !is_kept {
            saved.provisional.insert(class, routine);
            return;
        }
        saved.fastest.insert(class, routine);
        self.merge_file(saved);
        // Without the file, the next process only tunes again.
        let _ = self.save(saved);
    }

    fn save(&self, saved: &Saved) -> std::io::Result<()> {
        let Some((path, folder)) = self.path.as_ref().and_then(|it| Some((it, it.parent()?)))
        else {
            return Ok(());
        };
        std::fs::create_dir_all(folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        std::fs::write(&draft, serde_json::to_vec_pretty(saved)?)?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

/// A size as part of a class: the next power of two, and whether vectors of eight divide it.
pub fn size_class(size: usize) -> String {
    format!("{}{}", size.next_power_of_two(), if size.is_multiple_of(8) { "" } else { "-odd" })
}

/// Runs the fastest of `rivals` for this `class`, timing them first if it is new. One that fails gives
/// way to the next, and the last of them to `others`. So `run` must not change its inputs.
pub fn choose<R: Copy + Debug, T>(
    cx: &mut Context,
    class: impl FnOnce() -> String,
    rivals: &[R],
    others: &[R],
    mut run: impl FnMut(&mut Context, R) -> Result<T>,
) -> Result<T> {
    let name = |routine: &R| format!("{routine:?}");
    let mut fastest = None;
    if let Some(number) = cx.gpu.only_routine.filter(|_| rivals.len() > 1) {
        return run(cx, rivals[number % rivals.len()]);
    } else if rivals.len() > 1 {
        let gpu = cx.gpu.clone();
        let class = class();
        let saved = gpu.tunings.saved.lock();
        let known = saved.fastest.get(&class).or(saved.provisional.get(&class));
        fastest = known.and_then(|known| rivals.iter().position(|it| name(it) == *known));
        let may_tune = saved.fastest.len() + saved.provisional.len() < MAX_CLASSES
            && gpu.has_room_for_kernels();
        drop(saved);
        if fastest.is_none() && may_tune {
            let (found, is_fair) = find_fastest(cx, rivals, &mut run)?;
            fastest = found;
            // If all have failed, the first stands for them, so that they are not timed again.
            gpu.tunings.record(class, name(&rivals[fastest.unwrap_or(0)]), is_fair);
        }
    }
    let rest = (0..rivals.len()).filter(|index| Some(*index) != fastest);
    let mut failure = Error::new(ErrorKind::Internal, "the GPU has no routine for it");
    for routine in fastest.into_iter().chain(rest).map(|index| &rivals[index]).chain(others) {
        match run(cx, *routine) {
            Ok(result) => return Ok(result),
            Err(cause) => failure = cause,
        }
        cx.stop.check()?;
        cx.check_usable()?;
    }
    Err(failure)
}

/// The fastest that works, and whether none lacked memory or was timed beside other sessions.
fn find_fastest<R: Copy, T>(
    cx: &mut Context,
    rivals: &[R],
    run: &mut impl FnMut(&mut Context, R) -> Result<T>,
) -> Result<(Option<usize>, bool)> {
    let before = cx.counts;
    let mut times = Vec::new();
    let mut is_fair = true;
    let of_others = |cx: &Context| cx.gpu.commands.load(Ordering::Relaxed) - cx.queue.commands;
    let others_before = of_others(cx);
    for (index, routine) in rivals.iter().enumerate() {
        let mut timed = |cx: &mut Context| {
            let start = Instant::now();
            run(cx, *routine)?;
            cx.finish().map(|()| start.elapsed())
        };
        // The first run compiles.
        match timed(cx).and_then(|_| best_time(|| timed(cx))) {
            Ok(time) => times.push((time, index)),
            Err(cause) => is_fair &= cause.kind() != ErrorKind::OutOfMemory,
        }
        cx.stop.check()?;
        cx.check_usable()?;
    }
    is_fair &= of_others(cx) == others_before;
    // Trials are no part of the program.
    cx.counts.launches = before.launches;
    cx.counts.tensor_core_launches = before.tensor_core_launches;
    Ok((times.into_iter().min().map(|(_, index)| index), is_fair))
}

fn best_time(mut timed: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let start = Instant::now();
    let mut best = timed()?;
    for _ in (1..TRIALS).take_while(|_| start.elapsed() < ENOUGH) {
        best = best.min(timed()?);
    }
    Ok(best)
}
