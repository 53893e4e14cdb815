//! The gRPC binding's messages. Each is turned into its JSON or made from it, so there is one set of wire types.

use std::sync::LazyLock;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor};
use serde_json::Value;

use super::{A2aError, Method};
use crate::json::MAX_VALUES;

pub const SERVICE: &str = "lf.a2a.v1.A2AService";
/// Of `proto/a2a.proto`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/a2a.bin"));
/// What protobuf's libraries read. An object in `data` or `metadata` takes three levels.
const MAX_LEVELS: usize = 100;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build has compiled them"));

/// One method of the service.
#[derive(Clone)]
pub struct Rpc {
    pub method: Method,
    descriptor: MethodDescriptor,
}

impl Rpc {
    pub fn named(name: &str) -> Option<Self> {
        let descriptor =
            POOL.get_service_by_name(SERVICE)?.methods().find(|it| it.name() == name)?;
        Some(Self { method: Method::named(name)?, descriptor })
    }

    /// Counts the fields at all depths without building any, and refuses what is over the limits.
    pub fn count_values(&self, request: &[u8]) -> Result<usize, A2aError> {
        let mut count = 0;
        walk(request, &self.descriptor.input(), 1, &mut count).map(|()| count)
    }

    /// As JSON-RPC would have them. Call [`Self::count_values`] first.
    pub fn params(&self, request: Bytes) -> Result<Value, A2aError> {
        let message =
            DynamicMessage::decode(self.descriptor.input(), request).map_err(malformed)?;
        let mut params = serde_json::to_value(message).map_err(malformed)?;
        restore_integers(&mut params);
        Ok(params)
    }

    /// From the JSON of a result or an event.
    pub fn response(&self, json: &[u8]) -> serde_json::Result<Bytes> {
        let mut parser = serde_json::Deserializer::from_slice(json);
        let message = DynamicMessage::deserialize(self.descriptor.output(), &mut parser)?;
        Ok(message.encode_to_vec().into())
    }
}

fn walk(
    mut bytes: &[u8],
    message: &MessageDescriptor,
    level: usize,
    count: &mut usize,
) -> Result<(), A2aError> {
    while !bytes.is_empty() {
        *count += 1;
        if *count > MAX_VALUES || level > MAX_LEVELS {
            return Err(A2aError::InvalidRequest(format!(
                "the message has more than {MAX_VALUES} fields, or {MAX_LEVELS} levels"
            )));
        }
        let (number, wire_type) = decode_key(&mut bytes).map_err(malformed)?;
        let inner = message.get_field(number).and_then(|field| field.kind().as_message().cloned());
        match (wire_type, inner) {
            (WireType::LengthDelimited, Some(inner)) => {
                let length = decode_varint(&mut bytes).map_err(malformed)?;
                let content = usize::try_from(length).ok().and_then(|it| bytes.split_off(..it));
                walk(
                    content.ok_or_else(|| malformed("it is cut short"))?,
                    &inner,
                    level + 1,
                    count,
                )?;
            }
            (WireType::StartGroup, _) => return Err(malformed("it has a group")),
            _ => skip_field(wire_type, number, &mut bytes, DecodeContext::default())
                .map_err(malformed)?,
        }
    }
    Ok(())
}

/// Protobuf has only doubles in `data`, and the agent would read `3.0` where 3 was sent.
fn restore_integers(value: &mut Value) {
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_integers),
        Value::Object(members) => members.values_mut().for_each(restore_integers),
        _ => {
            if let Some(whole) = value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() <= EXACT)
            {
                *value = (whole as i64).into();
            }
        }
    }
}

fn malformed(problem: impl std::fmt::Display) -> A2aError {
    A2aError::Parse(format!("the message cannot be read: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A field that holds a message.
    fn field(number: u32, content: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        prost::encoding::bytes::encode(number, &content.to_vec(), &mut encoded);
        encoded
    }

    #[test]
    fn a_request_is_refused_before_it_is_built_if_it_is_too_wide_too_deep_or_broken() {
        let problem = |request: &[u8]| {
            Rpc::named("SendMessage").unwrap().count_values(request).unwrap_err().to_string()
        };
        let empty_parts = field(2, &field(5, &[]).repeat(MAX_VALUES));
        assert!(problem(&empty_parts).contains("1000000 fields"));
        let lists = (0..50).fold(Vec::new(), |inner, _| field(6, &field(1, &inner)));
        assert!(problem(&field(2, &field(5, &field(4, &lists)))).contains("100 levels"));
        assert!(problem(&field(2, b"message")[..4]).contains("cut short"));
    }
}
