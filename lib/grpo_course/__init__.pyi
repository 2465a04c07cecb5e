# The public surface. Editors read this file, and `__init__.py` imports each name from it on first use.

from .checks.audit import audit as audit
from .checks.contract import check_env as check_env
from .checks.doctor import check_setup as check_setup
from .core.agent import Agent as Agent
from .core.capabilities import Conversational as Conversational
from .core.env import Action as Action, Env as Env, Step as Step
from .core.episodes import (
    Episode as Episode,
    Policy as Policy,
    Trajectory as Trajectory,
    Turn as Turn,
    collect as collect,
)
from .core.evaluation import Report as Report, evaluate as evaluate, evaluate_tasks as evaluate_tasks
from .core.intervals import Interval as Interval, bootstrap as bootstrap, paired as paired
from .core.policies import from_script as from_script, repeat as repeat, scripted as scripted
from .core.replies import Parsed as Parsed, Reply as Reply, parse_reply as parse_reply
from .core.rewards import Judgement as Judgement, Reward as Reward, Term as Term
from .core.schemas import narrow as narrow
from .core.splits import seeds as seeds
from .engine.backends import Backend as Backend, choose_backend as choose_backend
from .engine.bridge import SharedPrefixTrainer as SharedPrefixTrainer
from .envs import make_env as make_env
from .envs.prompts import PromptsEnv as PromptsEnv
from .envs.tool_calls import Tools as Tools
from .envs.with_tools import ToolEnv as ToolEnv
from .exercises import check_answer as check_answer
from .models.agents import load_agent as load_agent
from .models.loading import model_source as model_source
from .remote.client import connect as connect
from .remote.launch import Server as Server
from .reward_models.labelled_states import LabelledState as LabelledState, load_states as load_states
from .reward_models.learned import RewardModel as RewardModel
from .runs.comparison import compare_runs as compare_runs
from .runs.lessons import lesson_run as lesson_run, skips_training as skips_training
from .runs.run import Run as Run
from .settings.profiles import Profile as Profile, get_profile as get_profile
from .storage.logs import load_log as load_log
from .storage.reports import load_report as load_report
from .storage.run_folder import lesson_folder as lesson_folder, recorded_run as recorded_run
from .storage.sampled_replies import load_replies as load_replies
from .storage.trajectories import (
    load_trajectories as load_trajectories,
    save_csv as save_csv,
    save_trajectories as save_trajectories,
    to_dataset as to_dataset,
)
from .support.errors import CourseError as CourseError
from .support.figures import set_style as set_style
from .training.config import grpo_config as grpo_config
from .training.health import diagnose as diagnose
from .training.loop import train as train
from .training.rollouts import Rollout as Rollout, roll_out as roll_out
from .views.comparisons import comparison_text as comparison_text, plot_comparison as plot_comparison
from .views.diagrams import diagram as diagram
from .views.masks import show_mask as show_mask
from .views.monitor import Monitor as Monitor
from .views.plots import plot_audit as plot_audit, plot_report as plot_report, plot_training as plot_training
from .views.prefixes import plot_tree as plot_tree
from .views.tables import (
    audit_table as audit_table,
    metrics_table as metrics_table,
    report_table as report_table,
    theme_table as theme_table,
    verdict_text as verdict_text,
)
from .views.widgets import (
    advantage_widget as advantage_widget,
    episodes_widget as episodes_widget,
    play_widget as play_widget,
    replies_widget as replies_widget,
    reward_widget as reward_widget,
)
