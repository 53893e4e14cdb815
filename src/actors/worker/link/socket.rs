//! What lasts as long as one socket to dsh: its streams, and the requests that were sent on it.

use std::collections::HashMap;

use actix::SpawnHandle;
use futures_channel::mpsc;
use serde::Serialize;
use serde_json::{Value, json};

use super::{PendingRequest, STREAM_CAPACITY, bounded};
use crate::dsh::frames::{ClientFrame, Payload};
use crate::dsh::{Client, Refusal};

/// The id of the `$events` stream.
pub const EVENTS: u64 = 0;

pub struct OpenSocket {
    pub client: Client,
    /// Those that read it and write it.
    pub tasks: [SpawnHandle; 2],
    /// Something has arrived since the last check.
    pub is_alive: bool,
    /// Oldest first. Those that nobody watches are left alone.
    pub requests: Vec<PendingRequest>,
    /// Holds at most an open and a cancel for each stream.
    outgoing: mpsc::UnboundedSender<String>,
    streams: HashMap<u64, mpsc::Sender<Result<String, Refusal>>>,
}

/// A stream's reader has fallen behind, and the stream is closed.
pub struct Overflow;

impl OpenSocket {
    /// Opens `$events` on it.
    pub fn new(
        client: Client,
        outgoing: mpsc::UnboundedSender<String>,
        tasks: [SpawnHandle; 2],
    ) -> Self {
        let (streams, requests) = Default::default();
        let socket = Self { client, tasks, is_alive: true, requests, outgoing, streams };
        socket.open(EVENTS, "$events", json!({}));
        socket
    }

    pub fn follow(&mut self, id: u64, args: Value) -> mpsc::Receiver<Result<String, Refusal>> {
        let (sender, items) = bounded(STREAM_CAPACITY);
        self.streams.insert(id, sender);
        self.open(id, "session/follow", args);
        items
    }

    pub fn deliver(&mut self, id: u64, item: String) -> Result<(), Overflow> {
        let sent = self.streams.get_mut(&id).map(|stream| stream.try_send(Ok(item)));
        if sent.is_some_and(|sent| sent.is_err_and(|error| error.is_full())) {
            self.close(id);
            return Err(Overflow);
        }
        Ok(())
    }

    /// dsh has ended the stream.
    pub fn ended(&mut self, id: u64, refusal: Option<Refusal>) {
        if let Some((mut stream, refusal)) = self.streams.remove(&id).zip(refusal) {
            let _ = stream.try_send(Err(refusal));
        }
    }

    pub fn close(&mut self, id: u64) {
        if self.streams.remove(&id).is_some() {
            self.send::<()>(&ClientFrame::Cancel { stream_id: &id.to_string() });
        }
    }

    fn open(&self, id: u64, endpoint: &str, args: Value) {
        self.send(&ClientFrame::Open {
            stream_id: &id.to_string(),
            endpoint,
            payload: Payload { args },
        });
    }

    fn send<Args: Serialize>(&self, frame: &ClientFrame<Args>) {
        let _ = self.outgoing.unbounded_send(serde_json::to_string(frame).unwrap_or_default());
    }
}
