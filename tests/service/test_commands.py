import signal

from testkit.caller import Caller, problem
from testkit.servers import Service


def test_serve_stops_cleanly_keeps_results_and_obeys_the_keys_command(tmp_path, case):
    with Service(tmp_path) as service, Caller(service.url) as api:
        job = api.finish(api.upload_case(*case))
        paths = [f"/v1/jobs/{job['id']}/{part}" for part in ("model", "report", "statistics")]
        before = [api.get(path).raise_for_status().content for path in paths]
        second = service.command("serve", "--port", service.port)
        assert (second.returncode, "Try another --host or --port" in second.stderr) == (1, True)
        assert service.stop(signal.SIGINT) == 0
        assert "Traceback" not in service.log.read_text()

        service.start()
        key = service.create_key()
        assert problem(api.get(paths[0])) == (401, "bad_key")
        api.headers["authorization"] = f"Bearer {key}"
        assert [api.get(path).content for path in paths] == before
        listing = service.command("keys", "list").stdout
        assert key not in listing + service.log.read_text()
        assert service.command("keys", "revoke", listing.splitlines()[1].split()[0]).returncode == 0
        assert problem(api.get(paths[0])) == (401, "bad_key")
