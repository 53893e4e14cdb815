//! One bucket's requests. Each is tried once and has a time limit.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use url::{Host, Url};

use super::GcsError;
use super::credentials::Credentials;
use super::names::Names;
use crate::config::Gcs;
use crate::stores::StoreError;
use crate::text::excerpt;

pub(super) const GZIP: &str = "application/gzip";
pub(super) const JSON: &str = "application/json";
const GOOGLE: &str = "https://storage.googleapis.com";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For an answer to begin, and for each further piece of it.
const PATIENCE: Duration = Duration::from_secs(15);
/// In bytes a second. A request gets the time that its body takes at this rate on top.
const SLOWEST_UPLOAD: usize = 64 << 10;
/// More than a full page of a listing.
const LARGEST_ANSWER: u64 = 32 << 20;

#[derive(Clone)]
pub struct Bucket {
    pub(super) http: reqwest::Client,
    pub(super) names: Arc<Names>,
    objects_url: Arc<Url>,
    upload_url: Arc<Url>,
    credentials: Option<Arc<Credentials>>,
}

/// One version of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Generation(String);

impl Generation {
    /// As a precondition: there must be no such object yet.
    pub fn absent() -> Self {
        Self("0".to_owned())
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Object {
    pub name: String,
    pub generation: Generation,
    #[serde(default)]
    pub metadata: CustomMetadata,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct CustomMetadata {
    #[serde(rename = "dshTaskList", default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// It has no `contentEncoding`, with which GCS would unzip an object on the way out.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewObject<'a> {
    pub name: &'a str,
    pub content_type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<CustomMetadata>,
}

/// With the checksum of its content, so that GCS refuses what has changed on the way.
#[derive(Serialize)]
pub(super) struct Checked<'a> {
    #[serde(flatten)]
    object: &'a NewObject<'a>,
    crc32c: String,
}

impl NewObject<'_> {
    pub fn checked(&self, crc32c: u32) -> Checked<'_> {
        Checked { object: self, crc32c: STANDARD.encode(crc32c.to_be_bytes()) }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ObjectPage {
    #[serde(default)]
    pub items: Vec<Object>,
    pub next_page_token: Option<String>,
}

impl Bucket {
    /// Reads the key file, and contacts nobody.
    pub fn new(settings: &Gcs) -> Result<Self, StoreError> {
        let endpoint = if settings.endpoint.is_empty() { GOOGLE } else { &settings.endpoint };
        let bad_endpoint = || StoreError("tasks.gcs.endpoint is not a URL".to_owned());
        let endpoint = Url::parse(endpoint).map_err(|_| bad_endpoint())?;
        let url = |api: &[&str]| {
            let mut url = endpoint.clone();
            let mut path = url.path_segments_mut().map_err(|()| bad_endpoint())?;
            path.pop_if_empty().extend(api).extend(["b", &settings.bucket, "o"]);
            drop(path);
            Ok::<_, StoreError>(Arc::new(url))
        };
        // In a resumable upload, 308 is not a redirect.
        let mut http = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("dsh-relay/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT);
        if is_loopback(&endpoint) {
            http = http.no_proxy();
        }
        Ok(Self {
            http: http.build().map_err(GcsError::from)?,
            names: Arc::new(Names::new(&settings.prefix)),
            objects_url: url(&["storage", "v1"])?,
            upload_url: url(&["upload", "storage", "v1"])?,
            credentials: Credentials::choose(settings)?.map(Arc::new),
        })
    }

    /// Uses each permission that the relay needs. Replacing an object takes the one to delete it.
    pub async fn check(&self) -> Result<(), StoreError> {
        let name = self.names.probe();
        self.list(&name, "**", None).await?;
        self.put(&NewObject { name: &name, content_type: JSON, metadata: None }, b"{}", None)
            .await?;
        self.object(&name).await?;
        self.send(self.object_request(Method::DELETE, &name), 0).await?;
        Ok(())
    }

    /// One that is not there is no error.
    pub(super) async fn delete(&self, name: &str) -> Result<(), GcsError> {
        found(self.send(self.object_request(Method::DELETE, name), 0).await).map(drop)
    }

    pub(super) async fn object(&self, name: &str) -> Result<Option<Object>, GcsError> {
        match found(self.send(self.object_request(Method::GET, name), 0).await)? {
            Some(response) => json(response).await.map(Some),
            None => Ok(None),
        }
    }

    pub(super) async fn list(
        &self,
        prefix: &str,
        glob: &str,
        page_token: Option<&str>,
    ) -> Result<ObjectPage, GcsError> {
        let fields = "nextPageToken,items(name,generation,metadata)";
        let request = self.http.get(Url::clone(&self.objects_url));
        let request = request.query(&[("prefix", prefix), ("matchGlob", glob), ("fields", fields)]);
        json(self.send(request.query(&[("pageToken", page_token)]), 0).await?).await
    }

    /// False if there is no such object, and [`GcsError::Changed`] if it is not `expected`.
    pub(super) async fn download(
        &self,
        name: &str,
        expected: Option<&Generation>,
        limit: u64,
        into: &mut (impl AsyncWrite + Unpin),
    ) -> Result<bool, GcsError> {
        let request = self.object_request(Method::GET, name).query(&[("alt", "media")]);
        let request = request.query(&[("ifGenerationMatch", expected)]);
        let Some(response) = found(self.send(request, 0).await)? else { return Ok(false) };
        match copy_within(response, limit, into).await? {
            true => Ok(true),
            false => Err(GcsError::unreadable(name, format!("it has more than {limit} bytes"))),
        }
    }

    /// Writes content and metadata together. [`GcsError::Changed`] if the object is not `expected`.
    pub(super) async fn put(
        &self,
        object: &NewObject<'_>,
        content: &[u8],
        expected: Option<&Generation>,
    ) -> Result<Object, GcsError> {
        let boundary = uuid::Uuid::new_v4().simple();
        let part = |content_type| format!("--{boundary}\r\nContent-Type: {content_type}\r\n\r\n");
        let object = object.checked(crc32c::crc32c(content));
        let description = serde_json::to_string(&object).map_err(std::io::Error::from)?;
        let head = format!("{}{description}\r\n{}", part(JSON), part(object.object.content_type));
        let body = [head.as_bytes(), content, format!("\r\n--{boundary}--").as_bytes()].concat();
        let request = self.upload_request("multipart").query(&[("ifGenerationMatch", expected)]);
        let request =
            request.header(CONTENT_TYPE, format!("multipart/related; boundary={boundary}"));
        json(self.send(request.body(body), content.len()).await?).await
    }

    pub(super) fn upload_request(&self, upload_type: &str) -> RequestBuilder {
        self.http.post(Url::clone(&self.upload_url)).query(&[("uploadType", upload_type)])
    }

    fn object_request(&self, method: Method, name: &str) -> RequestBuilder {
        let mut url = Url::clone(&self.objects_url);
        if let Ok(mut path) = url.path_segments_mut() {
            path.push(name);
        }
        self.http.request(method, url)
    }

    /// Adds the token, and turns every answer but a success into an error.
    pub(super) async fn send(
        &self,
        mut request: RequestBuilder,
        body_bytes: usize,
    ) -> Result<Response, GcsError> {
        if let Some(credentials) = &self.credentials {
            request = request.bearer_auth(credentials.token().await?.as_str());
        }
        let response = send_in_time(request, body_bytes).await?;
        if let (StatusCode::UNAUTHORIZED, Some(credentials)) =
            (response.status(), &self.credentials)
        {
            credentials.drop_token().await;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::PRECONDITION_FAILED => Err(GcsError::Changed),
            status => Err(GcsError::Refused { status, detail: complaint(response).await }),
        }
    }
}

pub(super) async fn send_in_time(
    request: RequestBuilder,
    body_bytes: usize,
) -> Result<Response, GcsError> {
    let for_body = Duration::from_secs((body_bytes / SLOWEST_UPLOAD) as u64);
    Ok(timeout(PATIENCE + for_body, request.send()).await??)
}

fn found(sent: Result<Response, GcsError>) -> Result<Option<Response>, GcsError> {
    match sent {
        Err(GcsError::Refused { status: StatusCode::NOT_FOUND, .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// False if the body is over the limit.
async fn copy_within(
    mut response: Response,
    limit: u64,
    into: &mut (impl AsyncWrite + Unpin),
) -> Result<bool, GcsError> {
    let mut copied = 0;
    while let Some(piece) = timeout(PATIENCE, response.chunk()).await?? {
        copied += piece.len() as u64;
        if copied > limit {
            return Ok(false);
        }
        into.write_all(&piece).await?;
    }
    into.flush().await?;
    Ok(true)
}

async fn json<T: DeserializeOwned>(response: Response) -> Result<T, GcsError> {
    let mut body = Vec::new();
    let is_whole = copy_within(response, LARGEST_ANSWER, &mut body).await?;
    let parsed = serde_json::from_slice(&body).ok().filter(|_| is_whole);
    parsed.ok_or(GcsError::Unexpected("an answer that is not its JSON"))
}

/// GCS's own words, which name the account and the permission that it lacks.
async fn complaint(response: Response) -> String {
    #[derive(Deserialize)]
    struct Refusal {
        error: Reason,
    }
    #[derive(Deserialize)]
    struct Reason {
        message: String,
    }
    let quote = |refusal: Refusal| format!(" ({})", excerpt(&refusal.error.message, 300));
    json(response).await.map(quote).unwrap_or_default()
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}
