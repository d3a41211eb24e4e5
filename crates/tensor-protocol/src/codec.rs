//! Turns messages into bytes.

use bytes::Bytes;
use serde::Serialize;

/// Appends `value` to `start`.
pub fn encode(start: Vec<u8>, value: &impl Serialize) -> Bytes {
    // Postcard fails only on a full buffer or a sequence of unknown length, and these have neither.
    postcard::to_extend(value, start).unwrap_or_default().into()
}
