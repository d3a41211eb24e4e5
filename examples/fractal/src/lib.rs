//! The WebAssembly module of a page that draws the Mandelbrot set on a server's device.
//!
//! `cargo xtask fractal` builds it and serves the page.
#![cfg(target_family = "wasm")]

mod mandelbrot;

use teletensor::{ConnectionState, ConnectionWatch, Device, RemoteOptions};
use wasm_bindgen::prelude::*;

use crate::mandelbrot::View;

/// A session on a server's device.
#[wasm_bindgen]
pub struct Viewer(Device);

/// A picture, and what the session has cost up to it.
#[wasm_bindgen(getter_with_clone)]
pub struct Frame {
    /// One byte for each pixel, by rows: for how many steps its point stayed near the origin.
    pub steps: Vec<u8>,
    /// Bytes that the page has sent.
    pub sent: f64,
    /// Bytes that it has received.
    pub received: f64,
    /// Times that the session has gone on over a new link.
    pub reconnects: f64,
}

#[wasm_bindgen]
impl Viewer {
    /// Connects to the device that `spec` names.
    pub async fn connect(spec: &str, token: &str) -> Result<Viewer, JsError> {
        let mut options = spec.parse::<RemoteOptions>()?.label("fractal");
        if !token.is_empty() {
            options = options.credential(token);
        }
        Ok(Self(options.init_async().await?))
    }

    /// The hardware's name.
    pub fn name(&self) -> Result<String, JsError> {
        Ok(self.0.name()?.into())
    }

    /// Draws the square pixels of side `pitch` around the point `x`, `y`.
    pub async fn draw(
        &self,
        x: f64,
        y: f64,
        pitch: f64,
        width: usize,
        height: usize,
    ) -> Result<Frame, JsError> {
        self.0.ready().await?;
        let steps = View { centre: [x, y], pitch, size: [width, height] }.steps(&self.0)?;
        // Both are queued before either is awaited, so they share one round trip.
        let (steps, stats) = (steps.to_vec_async(), self.0.stats_async());
        let (steps, stats) = (steps.await?, stats.await?);
        Ok(Frame {
            steps,
            sent: stats.bytes_sent as f64,
            received: stats.bytes_received as f64,
            reconnects: stats.reconnects as f64,
        })
    }

    /// Follows the link.
    pub fn watch(&self) -> Result<Option<Watch>, JsError> {
        Ok(self.0.watch_connection()?.map(Watch))
    }
}

/// Follows a session's link.
#[wasm_bindgen]
pub struct Watch(ConnectionWatch);

#[wasm_bindgen]
impl Watch {
    /// At the next change, what is wrong with the link, if anything. It fails once the session is over.
    pub async fn trouble(&mut self) -> Result<Option<String>, JsError> {
        Ok(match self.0.changed().await {
            ConnectionState::Reconnecting { cause, .. } => Some(format!("Reconnecting: {cause}")),
            ConnectionState::Draining { .. } => Some("The server is shutting down".into()),
            ConnectionState::Ended(cause) => return Err(cause.into()),
            _ => None,
        })
    }
}
