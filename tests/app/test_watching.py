"""`collabopt status`, `collabopt dashboard` and its page in Chromium, against real swarms."""

import json
import re
import signal
import socket
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM, chromium, serving
from benchmarks.large_run import LargeRun, member, round_news, view
from collabopt.app.dashboard.board import Board
from collabopt.protocol.news import Holdup
from tests.app.test_board import credit, event
from tests.app.test_demo import Demo
from tests.cli.test_commands import ENDLESS
from tests.net.contract.networks import free_address
from tests.support.commands import Terminals
from tests.support.processes import Crew
from tests.support.reference import feed, make_model
from tests.support.swarms import PATIENCE, eventually

MARKUP = "<img src=x onerror=\"document.title='!'\">&amp;"
LONG_NAME = "The workstation under the stairs at Grandmas_xyz"
PERSIAN = "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627"
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
def terminals(tmp_path):
    with closing(Terminals(tmp_path)) as terminals:
        yield terminals


@pytest.fixture
def page():
    """Whatever a test does, the page must log no error and ask nothing of another host."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with chromium() as browser:
        page, errors, hosts = browser.new_page(viewport={"width": 1200, "height": 900}), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert not errors and len(hosts) == 1


def fetch(url, **options):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **options), timeout=PATIENCE) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def curve_of(page):
    return len(page.locator("#figure-chart .curve").get_attribute("points").split())


def test_the_page_follows_a_real_swarm(page, terminals, shared_network, tmp_path):
    addresses = shared_network.addresses
    dashboard = terminals.run(
        "ann", "dashboard", "--initial-peers", *addresses, "--run-id", "run", "--port", 0
    )
    page.goto(url := dashboard.prints())
    expect(page.locator("#notice")).to_contain_text("Looking for the swarm")

    with closing(Crew(tmp_path, addresses)) as crew:
        first = crew.start(peer={"name": "ann"}, target_batch_size=256)
        ann, stranger = (page.locator("#peers tr", has_text=name) for name in ("ann", "<img"))
        expect(ann).to_contain_text("training")
        expect(page.locator("#notice")).to_be_hidden()
        points = curve_of(page)
        eventually(lambda: curve_of(page) > points)

        second = crew.start(peer={"name": MARKUP}, target_batch_size=256)
        expect(stranger.locator("td").nth(1)).to_have_text(MARKUP)
        expect(stranger.locator("td").nth(7)).to_have_text(re.compile(r"^[1-9]"))
        expect(page.locator("#events li", has_text="joined").first).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0 and page.title() == "run · collabopt"
        assert f'collabopt_peer_reachable{{name="ann",peer="{first.peer_id}",run="run"}} 1.0' in fetch(
            f"{url}metrics"
        )

        first.process.kill()  # the coordinator
        expect(ann.locator(".badge")).to_have_text("gone")
        expect(page.locator("#events li", has_text="lost")).to_contain_text("ann")
        points = curve_of(page)
        eventually(lambda: curve_of(page) != points)
        expect(stranger).to_contain_text("coordinator")

        second.process.kill()
        expect(page.locator("#notice")).to_contain_text(re.compile("Lost the swarm: none of its peers"))
        assert curve_of(page) > 1 and page.locator("#join").is_hidden()
    dashboard.stop()
    expect(page.locator("#notice")).to_contain_text("collabopt dashboard has stopped")


def test_the_page_of_a_large_run_fits_a_phone_goes_dark_and_does_not_grow(page):
    run, board = LargeRun(256), Board("large", "collabopt join " + "x" * 300)
    run.fill(board, 2000)
    board.is_open = True
    with serving(board, lambda: run.show(board, time.time())) as url:
        page.goto(url)
        expect(page.locator("#peers tr")).to_have_count(256)
        elements, epoch = page.locator("*").count(), page.locator("#epoch").inner_text()
        expect(page.locator("#epoch")).not_to_have_text(epoch)
        assert page.locator("*").count() < elements + 10
        expect(page.locator("#holdups")).to_contain_text("volunteer 7 keeps the others waiting")
        page.fill("#find", "volunteer 25")
        expect(page.locator("#peers tr")).to_have_count(7)

        background = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"
        assert min(page.evaluate(background)) > 200
        page.emulate_media(color_scheme="dark")
        assert max(page.evaluate(background)) < 50
        page.set_viewport_size({"width": 360, "height": 740})
        expect(page.locator("#join-line")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


class Scene:
    """A made-up run with thousands of past helpers. Each update changes every figure, and the ranks."""

    def __init__(self):
        self.board, self.epoch, self.health, self.events = Board("run", "collabopt join x"), 0, {}, []
        self.board.run_file, self.board.is_open = b"stop: {epochs: 100000}", True
        self._helpers = [credit(f"past{n}", 1, f"helper {n}") for n in range(3000)]
        self.update()

    def update(self):
        epoch = self.epoch = self.epoch + 1
        odd = epoch % 2
        members = [
            member("a", LONG_NAME, samples=9 + 9000 * odd, awaited=bool(odd), up=1e8 * odd, loss=1 / epoch),
            member("b", PERSIAN, samples=5000, awaited=bool(odd)),
        ]
        holdups = (Holdup(cause="upload", peer="a", phase="exchanging", share=0.5, rate=1e5),) * odd
        rounds = [round_news(200 + epoch, figures={"loss": 10.0 ** (-20 * odd)})]
        seen = view(members, rounds, holdups=holdups, **self.health)
        prospect = seen.prospect.model_copy(update={"phase": "exchanging" if odd else "gathering"})
        self.events.append(event(epoch, "lost", "c", f"cause {epoch}"))
        self.board.see(
            seen.model_copy(update={"prospect": prospect}), time.time(), self._helpers + self.events
        )

    def await_updates(self, page, count):
        for _ in range(count):
            expect(page.locator("#epoch")).not_to_have_text(page.locator("#epoch").inner_text())
            yield


def test_on_a_phone_the_page_is_steady_and_readable_and_keeps_a_selection(page):
    scene = Scene()
    page.set_viewport_size({"width": 360, "height": 740})
    with serving(scene.board, scene.update) as url:
        page.goto(url)
        name = page.locator("#peers td", has_text=LONG_NAME)
        assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth && cell.clientHeight > 40")
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        places, layouts = "[...document.querySelectorAll('section')].map(s => s.offsetTop).join()", set()
        first_event = page.locator("#events li > :last-child").last
        for selected, text in (first_event, "cause 1"), (name, LONG_NAME):
            selected.select_text()
            for _ in scene.await_updates(page, 2):
                assert page.evaluate("getSelection().toString()").strip() == text
                layouts.add(page.evaluate(places))
        assert len(layouts) == 1

        expect(page.locator("#more")).to_have_text("And 2,951 more, whom a search finds.")
        expect(page.locator("#peers tr").last).to_contain_text("Not credited to anyone")
        for search, found in ("HELPER 2999", "helper 2999"), (PERSIAN.replace("\u200c", ""), PERSIAN):
            page.fill("#find", search)
            expect(page.locator("#peers td:nth-child(2)")).to_have_text([found])
        page.fill("#find", "nobody")
        expect(page.locator("#more")).to_have_text("No peer has that name, id or device.")

        expect(page.locator("#outlook")).to_contain_text(
            re.compile("Training.*0% of 100,000 epochs.*Ends in", re.S)
        )
        scene.events.append(event(10**6, "warning", None, MARKUP))
        expect(page.locator("#warning")).to_contain_text(MARKUP)
        scene.events.append(event(10**6 + 1, "rolled_back", None, "to epoch 7"))
        scene.health = {"working": 0, "since_commit": 600.0}
        expect(page.locator("#outlook")).to_contain_text("Stalled: no round for 10 min; it needs a peer")
        expect(page.locator("#events li").first).to_contain_text("rolled back")
        assert page.locator("#warning").is_hidden() and page.locator("#rate").inner_text() == "0"


def test_the_server_is_read_only_and_answers_only_to_its_own_name():
    with serving(Board("run")) as url:
        assert "<title>" in fetch(url) and "<title>" in fetch(url, headers={"Host": "localhost:1"})
        assert fetch(f"{url}state", headers={"Host": "example.org"}) == 403
        assert fetch(f"{url}state", data=b"{}") == 405
        assert fetch(f"{url}server.py") == 404


def test_status_shows_a_run_and_lists_runs_and_names_what_is_wrong(terminals, swarm):
    opt = swarm.join(make_model(), target_batch_size=8)
    for seed in range(3):
        opt.report(loss=seed)
        feed(opt.model, opt, seed, 8)
    network = "--initial_peers", *swarm.network.addresses
    as_json, as_text, listing, misspelt = (
        terminals.run("ann", "status", *network, *words)
        for words in [
            ("--run_id", swarm.run_id, "--json"),
            ("--run-id", swarm.run_id),
            ["--json"],
            ("--run-id", "x"),
        ]
    )
    status = as_json.ends().prints()
    assert (status["run_id"], status["epoch"], status["figures"]) == (swarm.run_id, 3, {"loss": 2})
    assert [(p["id"], p["samples"], p["device"]) for p in status["peers"]] == [(opt.peer_id, 24, "CPU")]
    assert re.search(
        rf"epoch 3, 1 training.*0 of 8 samples.*\n{opt.peer_id[-8:]} +training", as_text.ends().prints(), re.S
    )
    assert swarm.run_id in listing.ends().prints()["runs"]
    assert re.search(f"'x' cannot be seen: no peer is listed.*\n.*{swarm.run_id}", misspelt.ends(1).stderr)
    assert opt._driver.alone


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["status"], "Give an invite, or --initial-peers"),
        (["status", "poems"], "'poems' is no invite"),
        (["status", "--initial-peers", "nonsense"], "nonsense"),
        (["dashboard", "--initial-peers", "ADDRESS"], "Name the run with --run-id"),
        (
            ["dashboard", "--initial-peers", "ADDRESS", "--run-id", "r", "--port", "TAKEN"],
            "another --host or --port",
        ),
    ],
)
def test_bad_arguments_get_a_cause(terminals, shared_network, words, error):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"ADDRESS": shared_network.addresses[0], "TAKEN": taken.getsockname()[1]}
        assert error in terminals.run("ann", *(values.get(word, word) for word in words)).ends(1).stderr


def test_a_closed_run_is_shown_to_its_owner_and_to_tokens_alone(terminals):
    (terminals.folder / "run.yaml").write_text(ENDLESS)
    flags = "--host-maddrs", LOOPBACK, "--admission", "token", "--name", "host", "--json"
    created = terminals.run("owner", "create", "run.yaml", *flags).prints()
    invite, token = created["invite"], terminals.run("owner", "invite", "--json").prints()["token"]
    volunteer = terminals.run("ann", "join", invite, "--name", "Ann's laptop", "--token", token)
    stranger = terminals.run("bob", "status", invite)
    by_name = terminals.run("bob", "status", "--initial-peers", *created["addresses"], "--run-id", "poems")
    assert "admits only holders of a token" in stranger.ends(1).stderr
    assert "has an owner" in by_name.ends(1).stderr

    volunteer.says(r"own share [1-9]")
    guest = terminals.run("ann", "status", invite, "--json", COLLABOPT_TOKEN=token)
    dashboard = terminals.run("owner", "dashboard", "poems", "--port", 0, "--json")
    status = guest.ends().prints()
    assert [(peer["name"], peer["trusted"]) for peer in status["peers"]] == [("Ann's laptop", False)]
    assert [(peer["name"], peer["state"]) for peer in status["others"]] == [("host", "following")]
    assert status["figures"]["loss"] > 0 and status["join_line"] is None
    urls = dashboard.prints()
    eventually(lambda: 'collabopt_peers{run="poems"} 1.0' in fetch(urls["metrics"]))
    assert "collabopt_invite" not in fetch(f"{urls['url']}state")
    dashboard.stop(signal.SIGTERM)


def test_a_dashboard_waits_for_its_run_to_be_created_or_started_and_sees_it_finish(page, terminals):
    (terminals.folder / "run.yaml").write_text(ENDLESS + "stop: {epochs: 3}\n")
    flags = "--port", 0, "--startup-timeout", 0.5
    by_name = terminals.run("owner", "dashboard", "poems", *flags)
    page.goto(by_name.prints())
    expect(page.locator("#notice")).to_contain_text("no run 'poems' has been created on this machine yet")

    create = "create", "run.yaml", "--host-maddrs", free_address(), "--json"
    owner = terminals.run("owner", *create)
    invite = owner.prints()["invite"]
    expect(page.locator("#outlook")).to_contain_text("Waiting: it needs a peer that trains, and has none.")
    owner.stop()

    by_invite = terminals.run("ann", "dashboard", invite, *flags)
    by_invite.says("goes on waiting: None of the initial peers could be reached")
    assert fetch(f"{by_invite.prints()}metrics").endswith('collabopt_up{run="poems"} 0.0\n')
    terminals.run("owner", *create).prints()
    terminals.run("ann", "join", invite, "--name", PERSIAN).ends()
    eventually(lambda: 'state="finished"} 1.0' in fetch(f"{by_invite.prints()}metrics"))
    expect(page.locator("#outlook")).to_contain_text(re.compile("Finished.*100% of 3 epochs", re.S))
    expect(page.locator("#peers tr").first).to_contain_text(PERSIAN)
    assert page.locator("#join").is_hidden() and page.locator("#next").is_hidden()
    by_name.stop(), by_invite.stop()


def test_the_demo_serves_its_own_run_and_leaves_nothing_behind(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BROWSER", "true")
    with ExitStack() as stack:
        demo = Demo(stack, ["--dashboard", "--epochs", "8", "--json"])
        url = next(line for line in demo.process.stderr if "The dashboard is at" in line).split()[-1]
        assert url.startswith("http://127.0.0.1:") and "<title>" in fetch(url)
        state = eventually(lambda: (seen := json.loads(fetch(f"{url}state")))["epoch"] == 8 and seen)
        assert {(peer["name"], peer["device"]) for peer in state["peers"] + state["gone"]} == {
            ("laptop", "CPU"),
            ("node", "2 x CPU"),
            ("latecomer", "CPU"),
        }
        assert state["run_id"] == "demo" and all(state["history"]["figures"]["loss"])
        status, output, progress = demo.end()
    assert status == 0 and json.loads(output)["epochs"] == 8, progress
    with pytest.raises(urllib.error.URLError):
        fetch(url)
