"""gRPC's own clients for health and reflection. Usage: python_grpc.py ADDRESS

What reflection gives must agree with the schema of the official A2A SDK.
"""

import sys

import grpc
from a2a.types import a2a_pb2
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

SERVICE = "lf.a2a.v1.A2AService"


def of_field(field):
    kind = field.message_type or field.enum_type
    return field.number, field.type, kind and kind.full_name, field.is_repeated, field.has_presence


def of_methods(service):
    return {
        method.name: (method.input_type.full_name, method.output_type.full_name, method.server_streaming)
        for method in service.methods
    }


channel = grpc.insecure_channel(sys.argv[1])
health = HealthStub(channel)
assert any(it.status == HealthCheckResponse.SERVING for it in health.Watch(HealthCheckRequest(), timeout=60))
assert health.Check(HealthCheckRequest(service=SERVICE)).status == HealthCheckResponse.SERVING
assert health.Check.future(HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND

reflection = ProtoReflectionDescriptorDatabase(channel)
assert {SERVICE, "grpc.health.v1.Health"} <= set(reflection.get_services())
assert DescriptorPool(reflection).FindMessageTypeByName("google.rpc.ErrorInfo").fields
ours, official = DescriptorPool(reflection).FindServiceByName(SERVICE).file, a2a_pb2.DESCRIPTOR
assert of_methods(ours.services_by_name["A2AService"]) == of_methods(official.services_by_name["A2AService"])
assert len(ours.message_types_by_name) > 20
for name, message in ours.message_types_by_name.items():
    for field in message.fields:
        theirs = official.message_types_by_name[name].fields_by_name[field.name]
        assert of_field(field) == of_field(theirs), field.full_name
for name, enum in ours.enum_types_by_name.items():
    theirs = official.enum_types_by_name[name]
    assert {it.name: it.number for it in enum.values} == {it.name: it.number for it in theirs.values}
print("passed")
