//! Real models for tests.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use teletensor::models::unstable::hub::{self, Refused};

use crate::skip::{say_skipped, skips};

/// The folder of a model from the hub; none if the calling test is to be skipped.
///
/// A mirror need not have every model, so an answer of 401, 403 or 404 always skips. Any other
/// failure [`skips`] too, unless `REQUIRE_MODELS` is set.
pub fn hub_model(id: &str) -> Option<PathBuf> {
    // A lookup takes a dozen round trips, so a process makes one for each model.
    static LOCATED: Mutex<BTreeMap<String, anyhow::Result<PathBuf>>> = Mutex::new(BTreeMap::new());
    let mut located = LOCATED.lock().unwrap_or_else(PoisonError::into_inner);
    match located.entry(id.into()).or_insert_with(|| hub::locate(id)) {
        Ok(folder) => return Some(folder.clone()),
        Err(error) if error.is::<Refused>() => say_skipped(error),
        Err(error) => {
            skips("REQUIRE_MODELS", format_args!("{id} cannot be fetched: {error:#}"));
        }
    }
    None
}
