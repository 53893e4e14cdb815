//! The WebSockets that the relay serves. This is the one module that uses actix-web-actors.

use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use actix_web::{HttpRequest, HttpResponse, web};
use actix_web_actors::ws::{self, CloseCode, WebsocketContext};
use futures_util::Stream;
use tokio::sync::mpsc;

use crate::actors::mux::{CloseReason, Outgoing};
use crate::services::slots::Slot;

const PING_EVERY: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(60);

/// Returns the response, and the texts that the browser sends.
pub fn accept(
    (request, payload): (&HttpRequest, web::Payload),
    protocol: Option<&str>,
    outgoing: Rc<Outgoing>,
    slot: Slot,
) -> actix_web::Result<(HttpResponse, impl Stream<Item = String> + use<>)> {
    let (incoming, mut received) = mpsc::unbounded_channel();
    let socket = Socket { incoming, outgoing, last_received: Instant::now(), _slot: slot };
    let response = ws::WsResponseBuilder::new(socket, request, payload)
        .protocols(protocol.as_slice())
        .start()?;
    Ok((response, futures_util::stream::poll_fn(move |context| received.poll_recv(context))))
}

struct Socket {
    /// Its reader shares this thread, and never waits.
    incoming: mpsc::UnboundedSender<String>,
    outgoing: Rc<Outgoing>,
    last_received: Instant,
    _slot: Slot,
}

impl Actor for Socket {
    type Context = WebsocketContext<Self>;

    fn started(&mut self, ctx: &mut Self::Context) {
        let next = async |outgoing: Rc<Outgoing>| Some((outgoing.take().await, outgoing));
        ctx.add_stream(futures_util::stream::unfold(self.outgoing.clone(), next));
        ctx.run_interval(PING_EVERY, |socket, ctx| {
            match socket.last_received.elapsed() < SILENCE {
                true => ctx.ping(b""),
                false => ctx.stop(),
            }
        });
    }
}

impl StreamHandler<Result<Vec<String>, CloseReason>> for Socket {
    fn handle(&mut self, frames: Result<Vec<String>, CloseReason>, ctx: &mut Self::Context) {
        match frames {
            Ok(frames) => frames.into_iter().for_each(|frame| ctx.text(frame)),
            Err(why) => {
                let code =
                    if why == CloseReason::Stalled { CloseCode::Again } else { CloseCode::Policy };
                ctx.close(Some((code, why.to_string()).into()));
                ctx.stop();
            }
        }
    }
}

impl StreamHandler<Result<ws::Message, ws::ProtocolError>> for Socket {
    fn handle(&mut self, message: Result<ws::Message, ws::ProtocolError>, ctx: &mut Self::Context) {
        self.last_received = Instant::now();
        match message {
            Ok(ws::Message::Text(text)) => drop(self.incoming.send(text.into())),
            Ok(ws::Message::Ping(data)) => ctx.pong(&data),
            Ok(ws::Message::Pong(_) | ws::Message::Nop) => {}
            Ok(ws::Message::Close(reason)) => {
                ctx.close(reason);
                ctx.stop();
            }
            _ => StreamHandler::<Result<Vec<String>, _>>::handle(
                self,
                Err(CloseReason::BadFrame),
                ctx,
            ),
        }
    }
}
