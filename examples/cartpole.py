"""Learn to balance Gymnasium's CartPole by the REINFORCE policy gradient (Williams 1992).

An episode scores a point for each step that the pole stays up, and ends at 500. Gymnasium counts the task as solved
at a mean of 475.
"""

import argparse

import gymnasium
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import anfold as torch
from anfold import nn
from anfold.distributions import Categorical

TASK = "CartPole-v1"
DISCOUNT = 0.99
TEST_EPISODES = 100


def play(act, episodes, seed, device):
    """Plays episodes side by side. Gives states, actions and rewards as [step, episode], with zeros after each end.

    They always have the length of the longest possible episode, so that one compiled step learns from all of them.
    """
    worlds, steps = gymnasium.make_vec(TASK, episodes), gymnasium.spec(TASK).max_episode_steps
    states = np.zeros((steps, episodes, 4), np.float32)
    actions, rewards = np.zeros((steps, episodes), np.int64), np.zeros((steps, episodes), np.float32)
    (state, _), running = worlds.reset(seed=seed), np.ones(episodes, bool)
    for step in range(steps):
        states[step], actions[step] = state, act(torch.tensor(state, device=device)).tolist()
        state, reward, fell, timed_out, _ = worlds.step(actions[step])
        rewards[step] = reward * running
        running &= ~(fell | timed_out)
        if not running.any():
            break
    return states, actions, rewards


def advantages(rewards):
    """The discounted rewards from each step on, standardised over the steps that were played."""
    returns, played = rewards.copy(), rewards > 0
    for step in reversed(range(len(returns) - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    return (returns - returns[played].mean()) / returns[played].std() * played


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--episodes", type=int, default=32, help="how many to play for each update")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="cartpole.png")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

    @torch.jit
    @torch.no_grad()
    def act(states):
        return Categorical(logits=policy(states)).sample()

    @torch.jit
    def learn(states, actions, weights):
        optimizer.zero_grad()
        loss = -(Categorical(logits=policy(states)).log_prob(actions) * weights).sum() / weights.count_nonzero()
        loss.backward()
        optimizer.step()

    scores, seeds = [], np.random.default_rng(args.seed).integers(2**31, size=args.updates + 1).tolist()
    for seed in (progress := tqdm(seeds[1:], desc="training")):
        states, actions, rewards = play(act, args.episodes, seed, args.device)
        learn(*[torch.tensor(x, device=args.device) for x in (states, actions, advantages(rewards))])
        scores.append(rewards.sum(0).mean())
        progress.set_postfix(score=f"{scores[-1]:.0f}", refresh=False)

    axes = Figure(layout="constrained").subplots(subplot_kw={"xlabel": "update", "ylabel": "mean score"})
    axes.plot(scores)
    axes.figure.savefig(args.plot)
    _, _, rewards = play(act, TEST_EPISODES, seeds[0], args.device)
    print(f"mean score: {rewards.sum(0).mean():.1f} over {TEST_EPISODES} new episodes")
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
