//! gRPC's own services, for health and reflection. They need no token.

use std::collections::HashMap;
use std::convert::Infallible;

use futures_util::future::{FutureExt, LocalBoxFuture};
use hyper::body::Incoming;
use hyper::{Request, Response};
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::Builder;

use super::health::Readiness;
use crate::a2a::protobuf::DESCRIPTORS;

const MESSAGE_BYTES: usize = 16 << 10;

type Call = Box<dyn Fn(Request<Incoming>) -> LocalBoxFuture<'static, Response<Body>>>;
/// By name.
pub type Services = HashMap<&'static str, Call>;

pub fn services(readiness: Readiness) -> Services {
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that a client can show the details of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let compiled = "the descriptors are compiled in";
    let (current, older) =
        (reflection().build_v1().expect(compiled), reflection().build_v1alpha().expect(compiled));
    Services::from([
        entry(HealthServer::new(readiness).max_decoding_message_size(MESSAGE_BYTES)),
        entry(current.max_decoding_message_size(MESSAGE_BYTES)),
        entry(older.max_decoding_message_size(MESSAGE_BYTES)),
    ])
}

fn entry<S>(service: S) -> (&'static str, Call)
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible>,
    S: NamedService + Clone + 'static,
{
    let call = move |request| service.clone().call(request).map(|Ok(it)| it).boxed_local();
    (S::NAME, Box::new(call))
}
