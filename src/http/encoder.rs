//! Encodes tasks and events for one caller. Each stored file becomes a URL, or is streamed inline.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use actix_web::body::SizedStream;
use actix_web::web::Data;
use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;
use futures_util::stream::{LocalBoxStream, StreamExt, TryStreamExt};
use tracing::warn;

use crate::a2a::{Content, Document, Part, Placeholders, Responder, StreamEvent, Task};
use crate::ids::TaskId;
use crate::services::a2a::Endpoint;
use crate::services::access::Requester;
use crate::services::downloads::Downloads;
use crate::stores::files::url_path;
use crate::text::file_name;

pub struct Encoder {
    pub responder: Responder,
    pub requester: Requester,
    pub endpoint: Arc<Endpoint>,
    pub downloads: Data<Downloads>,
    /// For a node that fetches the files itself.
    pub keeps_references: bool,
}

impl Encoder {
    /// Call these two on all that goes into one piece of JSON.
    pub fn prepare_task(&self, task: &mut Task, placeholders: &mut Placeholders) {
        let task_id = task.id.clone();
        task.file_parts_mut().for_each(|part| self.prepare_part(&task_id, part, placeholders));
    }

    pub fn prepare_event(&self, event: &mut StreamEvent, placeholders: &mut Placeholders) {
        let (task_id, parts) = event.file_parts_mut();
        parts.into_iter().for_each(|part| self.prepare_part(&task_id, part, placeholders));
    }

    fn prepare_part(&self, task_id: &TaskId, part: &mut Part, placeholders: &mut Placeholders) {
        let Content::Raw(content) = &mut part.content else { return };
        let Some(file) = content.as_stored() else { return };
        // A file that is lost must not take its task, and every page with that task, with it.
        let is_inline = file.is_inline_up_to(self.endpoint.inline_bytes)
            && self.downloads.may_have(&self.requester, file);
        if !is_inline {
            let url = file.url.clone().unwrap_or_else(|| {
                let path = url_path(task_id, &file.sha256.to_string(), &file_name(&part.filename));
                format!("{}{}{path}", self.requester.url, self.endpoint.path)
            });
            part.content = Content::Url(url);
        } else if !self.keeps_references {
            placeholders.replace(task_id, content);
        }
    }

    pub fn respond(
        self: &Rc<Self>,
        mut response: HttpResponseBuilder,
        document: Document,
    ) -> HttpResponse {
        match document.as_bytes() {
            Some(json) => response.body(json),
            None => response.body(SizedStream::new(document.length(), self.stream(document))),
        }
    }

    pub fn stream(
        self: &Rc<Self>,
        document: Document,
    ) -> LocalBoxStream<'static, io::Result<Bytes>> {
        let encoder = self.clone();
        let chunks = document.stream(move |task_id, file| {
            let encoder = encoder.clone();
            async move {
                let Self { downloads, requester, endpoint, .. } = &*encoder;
                downloads.content(requester, endpoint, task_id, &file).await
            }
        });
        chunks
            .inspect_err(|error| warn!(%error, "a response ends at a file that cannot be read"))
            .boxed_local()
    }
}
