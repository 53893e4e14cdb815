//! `/dsh/api/…`: dsh's remote protocol, behind the relay's tokens.

use actix_web::http::{Method, StatusCode};
use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::auth::{Auth, ClientRoute, SocketRoute, with_advice};
use super::body::{self, Bodies, BodyError, Format};
use super::streams::{SocketError, Sockets};
use super::with_retry_hint;
use crate::a2a::A2aError;
use crate::dsh::{Outcome, Refusal, UPLOAD};
use crate::ids::SessionId;
use crate::offload::if_large;
use crate::services::access::{Access, Denied, Requester};
use crate::services::gateway::{Envelope, Gateway, GatewayError};

/// `POST /dsh/api/METHOD`
pub async fn call(
    auth: Result<Auth<ClientRoute>, Denied>,
    request: HttpRequest,
    (method, payload): (web::Path<String>, web::Payload),
    (gateway, bodies): (Data<Gateway>, Data<Bodies>),
) -> HttpResponse {
    let mut form =
        if *method == UPLOAD { Form::Bare } else { Form::Response { rpc_id: Value::Null } };
    let requester = match auth {
        Ok(auth) => auth.requester,
        Err(denied) => return form.deny(&denied),
    };
    if request.method() != Method::POST {
        let refusal =
            GatewayError::not_offered(&format!("{} {method}", request.method())).refusal();
        return form.respond(StatusCode::NOT_FOUND, Outcome::refused(&refusal));
    }
    let calling = async {
        if *method == UPLOAD {
            let (body, _memory) =
                bodies.read((&request, payload), Format::Binary, bodies.limit).await?;
            return upload(&gateway, &requester, &request, body).await;
        }
        let limit = bodies.json_limit(&requester);
        let (body, _memory) = bodies.read((&request, payload), Format::Json, limit).await?;
        let mut envelope =
            if_large(body.len(), move || Envelope::parse(&body::as_text(&body)?)).await?;
        form = Form::Response { rpc_id: envelope.rpc_id.take() };
        if envelope.method.is_some_and(|named| named != *method) {
            return Err(GatewayError::BadRequest(
                "the body's method is not that of the path".into(),
            ));
        }
        gateway.call(&requester, &method, envelope.payload.args).await
    };
    match calling.await {
        Ok(outcome) => form.respond(StatusCode::OK, outcome),
        Err(error) => form.refuse(&error),
    }
}

async fn upload(
    gateway: &Gateway,
    requester: &Requester,
    request: &HttpRequest,
    body: web::Bytes,
) -> Result<Outcome, GatewayError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct File {
        session_id: SessionId,
        #[serde(default)]
        name: String,
    }
    let file = web::Query::<File>::from_query(request.query_string());
    let file = file.map_err(|error| GatewayError::BadRequest(error.to_string()))?;
    gateway.upload(requester, &file.session_id, &file.name, body).await
}

/// `GET /dsh/api/remote.mux`
pub async fn socket(
    auth: Result<Auth<SocketRoute>, Denied>,
    upgrade: (HttpRequest, web::Payload),
    (sockets, access, gateway): (Data<Sockets>, Data<Access>, Data<Gateway>),
) -> Result<HttpResponse, SocketError> {
    sockets.serve(auth?, upgrade, access, async move |requester, endpoint, args| {
        gateway.open(&requester, &endpoint, args).await
    })
}

impl ResponseError for SocketError {
    fn error_response(&self) -> HttpResponse {
        match self {
            Self::Denied(denied) => Form::Bare.deny(denied),
            Self::Full(_) => Form::Bare.refuse(&GatewayError::Busy(self.to_string())),
            Self::NoUpgrade(_) => {
                let refusal = GatewayError::BadRequest(self.to_string()).refusal();
                Form::Bare.respond(StatusCode::BAD_REQUEST, Outcome::refused(&refusal))
            }
        }
    }
}

impl From<BodyError> for GatewayError {
    fn from(error: BodyError) -> Self {
        A2aError::from(error).into()
    }
}

/// Where a result goes in a response.
enum Form {
    Response {
        rpc_id: Value,
    },
    /// As dsh answers an upload.
    Bare,
}

impl Form {
    fn respond(&self, status: StatusCode, result: Outcome) -> HttpResponse {
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "server-response", rename_all = "camelCase")]
        struct Response<'a> {
            rpc_id: &'a Value,
            result: Outcome,
        }
        match self {
            Self::Response { rpc_id } => {
                HttpResponse::build(status).json(Response { rpc_id, result })
            }
            Self::Bare => HttpResponse::build(status).json(result),
        }
    }

    /// As with dsh, a refusal travels with 200 unless clients and proxies act on its status. That of a spent budget
    /// does too, since they would only try again.
    fn refuse(&self, error: &GatewayError) -> HttpResponse {
        let status = match error {
            GatewayError::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            GatewayError::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            GatewayError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::OK,
        };
        with_retry_hint(self.respond(status, Outcome::refused(&error.refusal())))
    }

    fn deny(&self, denied: &Denied) -> HttpResponse {
        let code = match denied {
            Denied::Unknown(..) => "gateway/unauthenticated",
            Denied::TooFast { .. } => "gateway/rate-limited",
            Denied::NoKeys(_) => "gateway/unavailable",
            Denied::Role(_) | Denied::Agent(_) | Denied::NoRole(_) | Denied::WrongNode => {
                "gateway/forbidden"
            }
        };
        let refusal = Refusal { code: code.to_owned(), message: denied.to_string() };
        with_advice(denied, self.respond(denied.status_code(), Outcome::refused(&refusal)))
    }
}
