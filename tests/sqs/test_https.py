"""The setting `http_tls`."""

import json
import ssl
from contextlib import closing
from dataclasses import replace

import pytest

from support.broker import Broker
from support.raw import Request

pytestmark = pytest.mark.once


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def test_a_client_may_speak_tls_1_2_or_1_3(tmp_path, version):
    with Broker(tmp_path / "data", http_tls="true") as broker:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = context.maximum_version = version
        context.load_verify_locations(tmp_path / "data/identity/ca.pem")
        access = replace(broker.token("--admin"), endpoint=broker.endpoint)
        request = Request.json(access, "CreateQueue", {"QueueName": "secure"}).sign()
        with closing(request.connect()) as connection:
            connection.connect()
            connection.sock = context.wrap_socket(connection.sock, server_hostname="broker.popq.internal")
            assert connection.sock.version() == version.name.replace("_", ".")
            connection.request(request.method, request.path, request.body, request.headers)
            response = connection.getresponse()
            assert response.status == 200
            assert json.load(response)["QueueUrl"].startswith("https://")
