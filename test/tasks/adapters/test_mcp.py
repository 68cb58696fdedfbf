import pickle
import re

import psutil
import pytest
from runs import metrics, step_lines, wait_until
from scripted import call, play

from torchrl_llm import Tools, mcp_tools
from torchrl_llm.cli import main
from torchrl_llm.data.chat.literals import Unquoted
from torchrl_llm.data.images.messages import content_of
from torchrl_llm.envs.toolbox import Toolbox

pytest.importorskip("mcp")
# A server has an environment of its own, which the fork server cannot give it.
pytestmark = pytest.mark.fresh_interpreters

SERVER = '''
import io, os, time
from typing import Literal
from mcp.types import CallToolResult
try:
    from mcp.server.mcpserver import MCPServer, Image
    from mcp.server.mcpserver.exceptions import ToolError
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer, Image
    from mcp.server.fastmcp.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def repeat(text: str, times: int = 2, case: Literal["lower", "upper"] = "lower") -> str:
    """Repeats a text."""
    return getattr(text * times, case)()

@server.tool()
def picture():
    import PIL.Image
    PIL.Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "png")
    return ["Look.", Image(data=file.getvalue(), format="png")]

@server.tool()
def wordless() -> CallToolResult:
    return CallToolResult(content=[], structuredContent={"size": 3})

@server.tool()
async def act(how: str) -> str:  # In mcp 2, only an async tool can block the server.
    if how == "raise":
        raise ToolError("division by zero")
    {"die": lambda: os._exit(1), "hang": lambda: time.sleep(600), "tell": int}[how]()
    return f"process {os.getpid()}"

server.run()
'''

ENVIRONMENT = """
class Short:
    def reset(self, **columns):
        self.size = len(columns["prompt"])

    def look(self) -> int:
        return self.size

def size(environments, **others):
    return [one.size for one in environments]
"""


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    (path := tmp_path_factory.mktemp("mcp") / "server.py").write_text(SERVER)
    return mcp_tools(["python", path])


def outcome(box, name, timeout=60, **arguments):
    ((value, error),) = box.run([(name, box.bind(name, arguments))], timeout)
    return value if error is None else error


def test_a_copy_offers_the_servers_schemas_runs_calls_and_ends_its_server(tools, tokenizer):
    transform = Tools(pickle.loads(pickle.dumps(tools)))
    schema = transform.schemas[0]["function"]
    assert (schema["name"], schema["description"]) == ("repeat", "Repeats a text.")
    assert schema["parameters"]["properties"]["case"]["enum"] == ["lower", "upper"]
    calls = [("repeat", '{"text": "ab", "case": "upper"}'), ("repeat", "{}")]
    calls += [("act", '{"how": "raise"}'), ("act", '{"how": "tell"}')]
    episodes = play(tokenizer, [transform], *[[call(*one), "Done."] for one in calls])
    right, invalid, raised, told = (one[-1]["messages"][-1]["content"] for one in episodes)
    assert "ABAB" in right and "Field required" in invalid and "division by zero" in raised
    assert transform.counts == {"calls": 4, "errors": 2}
    assert not psutil.pid_exists(int(re.search(r"process (\d+)", told)[1]))


def test_images_types_and_a_server_that_dies_or_hangs(tools, monkeypatch):
    monkeypatch.setattr("torchrl_llm.tasks.adapters.mcp._PING_SECONDS", 0.1)
    box = Toolbox(tools)
    assert outcome(box, "repeat", text=Unquoted("12"), times=Unquoted("3")) == "121212"
    assert outcome(box, "wordless") == '{"size": 3}'
    text, image = content_of(outcome(box, "picture"))
    assert text["text"] == "Look." and image["image"].open().size == (3, 2)
    assert isinstance(outcome(box, "act", how="die"), ConnectionError)
    with pytest.warns(UserWarning) as caught:
        stuck = outcome(box, "act", how="tell")
        assert isinstance(outcome(box, "act", timeout=0.1, how="hang"), TimeoutError)
        wait_until(lambda: not psutil.pid_exists(int(stuck.split()[1])))
        assert outcome(box, "act", how="tell").startswith("process")
    assert sum("started again" in str(one.message) for one in caught) == 2
    box.close(60)


@pytest.mark.parametrize(
    ("command", "message"),
    [("./no-such-server", "did not start"), ("python -c pass", "has ended"), (" ", "needs a command")],
)
def test_a_server_that_does_not_start_is_named(command, message):
    with pytest.raises(ValueError, match=message):
        mcp_tools(command)


def test_the_recipe_trains_in_async_mode_beside_a_trl_class_from_a_file(model_folder, tmp_path):
    (file := tmp_path / "own.py").write_text(ENVIRONMENT)
    (tmp_path / "prompts.csv").write_text("prompt\n" + "\n".join(f"q{index}" for index in range(8)))
    settings = f"train.steps=1 rollout.prompts=2 rollout.group_size=2 eval.prompts=2 run.dir={tmp_path}/run"
    settings += f" mode=async model.name={model_folder} rollout.max_new_tokens=2 task=trl:{file}:Short"
    settings += f" task_options.rewards={file}:size data.train={tmp_path}/prompts.csv"
    assert main(["train", "--traceback", "mcp", *settings.split()]) == 0
    assert step_lines(tmp_path / "run")[0]["reward"] == metrics(tmp_path / "run")[-1]["eval/reward"] == 2
    transcript = (tmp_path / "run/rollouts/step-000001.jsonl").read_text()
    assert "largest" in transcript and "look" in transcript
