"""The live run, and the one door through which bindings and tools reach the core."""

from lrplan._history.differences import ended_adjustments, plan_differences
from lrplan._history.handover import former_names
from lrplan._history.timeline import Change, Timeline
from lrplan._rates.era import Era
from lrplan._rates.groups import Group
from lrplan._rates.request import Request, TotalLike
from lrplan._run.binding import Binding
from lrplan._run.controller import Controller, announce
from lrplan._run.monitor import Measurement, Monitor, Sums, interval_of
from lrplan._run.run import Run, controller_of, run_for
from lrplan._run.watch import Watcher
from lrplan._schedules.clock import Units
