"""`onward run SCRIPT.py:FUNCTION`."""

from tests.faults.harness import events
from tests.faults.stand_ins import arm, install

TARGET = "models/net.py:main"


def test_the_function_is_called_with_the_config(lab):
    lab.write("config.yml", "lr: 1\ndepth: 2")
    lab.write("project.py", "NAME = 'mine'")
    lab.write(
        "models/net.py",
        """
        import sys
        import project

        def main(config):
            print("called:", project.NAME, config.lr, config.depth, sys.argv[1:])

        if __name__ == "__main__":
            raise SystemExit("not to be run")
        """,
    )
    output = lab.onward("run", TARGET, "--set", "lr=0.5", "--", "--own").finish()
    assert "called: mine 0.5 2 ['--own']" in output
    assert "called: mine 0.5 3 ['--own']" in lab.onward("resume", "--set", "depth=3").finish()


def test_mistakes_are_named(lab):
    lab.write("config.yml", "EXPS_PATH: ./experiments")
    lab.write("models/net.py", "def main(config): pass")
    assert "Did you mean 'main'" in lab.onward("run", TARGET.replace("main", "mian")).finish(2)
    assert "--set KEY=VALUE" in lab.onward("run", TARGET, "epochs=3").finish(2)
    lab.write("idle.py", "MODEL_NAME = 'idle'\ndef main(cfg): print(cfg)")
    assert "Write idle.py:main" in lab.onward("run", "idle.py").finish(2)
    assert not (lab.folder / "experiments").exists()
    lab.write("bare.py", "def main(): pass")
    assert "Define it as main(config)" in lab.onward("run", "bare.py:main").finish(2)


def test_a_function_that_uses_onwards_loop_keeps_its_config_and_restarts_warm(lab):
    install(lab)
    lab.write(
        "train.py",
        """
        import os, signal
        import onward
        from files import strikes

        def main(config):
            run = onward.start()
            assert run.config is config
            for step in run.steps(4):
                run.state["sum"] = run.state.get("sum", 0) + step
                if step == 2 and strikes("kill"):
                    os.kill(os.getpid(), signal.SIGKILL)
            print("sum", run.state["sum"])
        """,
    )
    arm(lab, "kill")
    assert "sum 6" in lab.onward("run", "train.py:main", "--device", "cpu", "--dir", "run").finish()
    assert [entry["warm"] for entry in events(lab.folder / "run", "attempt")] == [False, True]
