//! What a program's devices have sent and moved, for its report.

use serde_json::Value;
use teletensor::{Device, Result};

/// The counters of several devices, added up.
#[derive(Debug, Default)]
pub struct Traffic {
    /// To the servers.
    pub bytes_sent: u64,
    /// From the servers.
    pub bytes_received: u64,
    /// How often a session was resumed.
    pub reconnects: u64,
    /// Moves of a tensor that did not pass this process.
    pub moves_between_servers: u64,
    /// Those that did.
    pub moves_through_client: u64,
}

impl Traffic {
    /// Asks each device.
    pub fn of(devices: &[Device]) -> Result<Self> {
        let mut total = Self::default();
        for device in devices {
            let stats = device.stats()?;
            total.bytes_sent += stats.bytes_sent;
            total.bytes_received += stats.bytes_received;
            total.reconnects += stats.reconnects;
            total.moves_between_servers += stats.moves_direct + stats.moves_in_server;
            total.moves_through_client += stats.moves_through_client;
        }
        Ok(total)
    }

    /// Puts each counter into a JSON object, under its name.
    pub fn add_to(&self, report: &mut Value) {
        report["bytes_sent"] = self.bytes_sent.into();
        report["bytes_received"] = self.bytes_received.into();
        report["reconnects"] = self.reconnects.into();
        report["moves_between_servers"] = self.moves_between_servers.into();
        report["moves_through_client"] = self.moves_through_client.into();
    }
}
