//! Opens the multiplexed WebSocket of a dsh, or of another relay's gateway.

use reqwest::header::HeaderMap;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::client::{Request, Response};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, tungstenite};

use super::client::CONNECT_TIMEOUT;
use crate::sandbox::MAX_MESSAGE_BYTES;
use crate::sandbox::control::Control;
use crate::text::root_cause;

/// One event holds a whole answer with the time of each delta, and a snapshot holds several.
const MAX_FRAME_BYTES: usize = 256 << 20;
/// The buffer is zeroed before every read, also for a single delta.
const READ_BYTES: usize = 32 << 10;

pub type Socket = WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>;

/// `base` is an http or https URL. An error is the cause, in words.
pub async fn dial(base: &str, headers: HeaderMap) -> Result<Socket, String> {
    let (request, limits) = (request(base, headers)?, limits(MAX_FRAME_BYTES));
    in_time(tokio_tungstenite::connect_async_with_config(request, limits, true)).await
}

/// The same for the dsh in that sandbox.
pub async fn dial_into(
    sandbox: &Control,
    base: &str,
    headers: HeaderMap,
) -> Result<Socket, String> {
    let (request, limits) = (request(base, headers)?, limits(MAX_MESSAGE_BYTES));
    let stream =
        MaybeTlsStream::Plain(sandbox.connect_to_dsh().await.map_err(|error| error.to_string())?);
    in_time(tokio_tungstenite::client_async_with_config(request, stream, limits)).await
}

fn request(base: &str, headers: HeaderMap) -> Result<Request, String> {
    let url = format!("{}/api/remote.mux", base.replacen("http", "ws", 1));
    let mut request = url.into_client_request().map_err(|error| root_cause(&error))?;
    request.headers_mut().extend(headers);
    Ok(request)
}

fn limits(frame_bytes: usize) -> Option<WebSocketConfig> {
    let limits = WebSocketConfig::default().read_buffer_size(READ_BYTES);
    Some(limits.max_message_size(Some(frame_bytes)).max_frame_size(Some(frame_bytes)))
}

async fn in_time(
    connecting: impl Future<Output = tungstenite::Result<(Socket, Response)>>,
) -> Result<Socket, String> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
    Ok(connected.map_err(|error| error.to_string())?.map_err(|error| root_cause(&error))?.0)
}
