//! Encodes results and events for one caller. Each stored file becomes a URL, or is streamed inline.

use std::io;
use std::sync::Arc;

use actix_web::body::SizedStream;
use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, TryFutureExt};
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use tracing::warn;

use super::card::Cards;
use crate::a2a::{
    A2aError, Binding, Content, Document, Method, Operation, Part, Placeholders, Responder,
    StreamEvent, Task,
};
use crate::ids::TaskId;
use crate::services::a2a::{OpenStream, Performed};
use crate::services::agents::AgentClient;
use crate::services::body_memory::Reservation;

pub struct Encoder {
    pub responder: Responder,
    pub client: AgentClient,
    /// For a node that fetches the files itself.
    pub keeps_references: bool,
    /// Of the inline files of one document together.
    pub max_inline_bytes: Option<u64>,
}

pub enum Encoded {
    Ready(Document),
    /// The operation is accepted, and its result may take long.
    Pending(BoxFuture<'static, Result<Document, A2aError>>),
    Stream(Box<Task>, OpenStream),
}

impl Encoder {
    pub async fn perform(
        self: &Arc<Self>,
        (operation, memory): (Operation, Reservation),
        cards: &Cards,
    ) -> Result<Encoded, A2aError> {
        let (Self { responder, client, .. }, method) = (&**self, operation.method());
        let mut placeholders = Placeholders::default();
        let json = match client.perform(operation, responder.version, memory).await? {
            Performed::Task(task) => {
                let encoder = self.clone();
                let encode = move |task| encoder.task(task, method == Method::Send);
                return Ok(Encoded::Pending(task.map_ok(encode).boxed()));
            }
            Performed::Stream(first, rest) => return Ok(Encoded::Stream(first, rest)),
            Performed::List(mut list) => {
                list.tasks.iter_mut().for_each(|task| self.prepare_task(task, &mut placeholders));
                responder.result(list)
            }
            Performed::PushConfig(config) => responder.push_config(config),
            Performed::PushConfigs(list) => responder.push_configs(list),
            Performed::ExtendedCard => {
                cards.encode(&client.endpoint, &client.head.requester.url, true, responder)
            }
            // Not 204, on which the official Python client fails.
            Performed::Nothing
                if method == Method::DeletePush && responder.binding == Binding::Rest =>
            {
                b"{}".to_vec()
            }
            Performed::Nothing => responder.result(()),
        };
        Ok(Encoded::Ready(placeholders.document(json)))
    }

    fn task(&self, mut task: Task, is_send: bool) -> Document {
        let mut placeholders = Placeholders::default();
        self.prepare_task(&mut task, &mut placeholders);
        placeholders.document(match is_send {
            true => self.responder.event(StreamEvent::Task(task), false),
            false => self.responder.task(task),
        })
    }

    /// Give the same `placeholders` for all events that go into one document.
    pub fn event(
        &self,
        mut event: StreamEvent,
        ends: bool,
        placeholders: &mut Placeholders,
    ) -> Vec<u8> {
        let (task_id, parts) = event.file_parts_mut();
        parts.into_iter().for_each(|part| self.prepare_part(&task_id, part, placeholders));
        self.responder.event(event, ends)
    }

    fn prepare_task(&self, task: &mut Task, placeholders: &mut Placeholders) {
        let task_id = task.id.clone();
        task.file_parts_mut().for_each(|part| self.prepare_part(&task_id, part, placeholders));
    }

    fn prepare_part(&self, task_id: &TaskId, part: &mut Part, placeholders: &mut Placeholders) {
        let Content::Raw(content) = &mut part.content else { return };
        let Some(file) = content.as_stored() else { return };
        let fits = self.max_inline_bytes.is_none_or(|max| placeholders.bytes() + file.bytes <= max);
        if !fits || !self.client.is_inline(file) {
            part.content = Content::Url(self.client.url_of(task_id, file, &part.filename));
        } else if !self.keeps_references {
            placeholders.replace(task_id, content);
        }
    }

    pub fn respond(
        self: &Arc<Self>,
        mut response: HttpResponseBuilder,
        document: Document,
    ) -> HttpResponse {
        match document.as_bytes() {
            Some(json) => response.body(json),
            None => response.body(SizedStream::new(document.length(), self.stream(document))),
        }
    }

    pub fn stream(self: &Arc<Self>, document: Document) -> BoxStream<'static, io::Result<Bytes>> {
        let encoder = self.clone();
        let chunks = document.stream(move |task_id, file| {
            let encoder = encoder.clone();
            async move { encoder.client.open(task_id, &file).await }
        });
        chunks
            .inspect_err(|error| warn!(%error, "a response ends at a file that cannot be read"))
            .boxed()
    }
}
