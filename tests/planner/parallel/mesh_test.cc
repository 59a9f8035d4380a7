#include "planner/parallel/mesh.h"

#include <gmock/gmock.h>

#include "planner/parallel/sharding.h"

namespace memplan {
namespace {

using testing::ElementsAre;

TEST(MeshTest, GroupsRunAlongTheirAxes) {
  const Mesh mesh({.sizes = {.pp = 2, .dp = 2, .fsdp = 2, .cp = 1, .tp = 4},
                   .kv_heads = 2,
                   .training = true});

  const Job job = mesh.MakeJob();

  // 23 is pp 1, dp 0, fsdp 1 and tp 3.
  ASSERT_EQ(job.ranks.size(), 32U);
  const Rank& rank = job.ranks[23];
  const auto members = [&](const ProcessGroup& group) {
    return job.groups[rank.groups[group.communicator]];
  };
  EXPECT_EQ(rank.program, 1U);
  EXPECT_THAT(members(mesh.pp), ElementsAre(7, 23));
  EXPECT_THAT(members(mesh.data), ElementsAre(19, 23, 27, 31));
  EXPECT_THAT(members(mesh.shard), ElementsAre(19, 23));
  EXPECT_THAT(members(mesh.tp), ElementsAre(20, 21, 22, 23));
  EXPECT_THAT(members(mesh.kv), ElementsAre(22, 23));
}

TEST(MeshTest, RanksThatShareAKeyValueHeadHaveTheSameRows) {
  const Mesh mesh({.sizes = {1, 1, 1, 1, 4}, .kv_heads = 2});
  const Parameter keys{"k_proj.weight", {6, 5}, Partition::kKvRows, 2};

  EXPECT_EQ(keys.LocalShape(mesh), Dims({3, 5}));
  EXPECT_EQ(keys.RangeAt(mesh, 1)->begin, 0);
  EXPECT_EQ(keys.RangeAt(mesh, 2)->begin, 3);
  EXPECT_EQ(keys.RangeAt(mesh, 3)->begin, 3);
}

TEST(MeshTest, ExpertSetsTakeTpThenFsdpThenDp) {
  const Mesh mesh({.sizes = {.pp = 1, .dp = 3, .fsdp = 4, .cp = 2, .tp = 2},
                   .expert_sets = 12,
                   .training = true});

  const Job job = mesh.MakeJob();

  // 29 is dp 1, fsdp 3, cp 0 and tp 1.
  const auto members = [&](const ProcessGroup& group) {
    return job.groups[job.ranks[29].groups[group.communicator]];
  };
  EXPECT_THAT(members(mesh.experts.peers), ElementsAre(9, 13, 25, 29, 41, 45));
  EXPECT_THAT(members(mesh.experts.shard), ElementsAre(21, 23, 29, 31));
  EXPECT_THAT(members(mesh.experts.dp), ElementsAre(29));
  EXPECT_EQ(mesh.ExpertSetOf(29), 7);
  EXPECT_EQ(job.ranks[29].shard, 29U);
}

TEST(MeshTest, RanksOfOneSetDivideItsExpertsWidth) {
  const Mesh mesh({.sizes = {1, 4, 1, 3, 4}, .expert_sets = 2});
  const Parameter up{"up_proj.weight", {5, 7, 3}, Partition::kExpertRows};

  EXPECT_EQ(up.LocalShape(mesh), Dims({3, 4, 3}));
  EXPECT_EQ(up.ExpertsAt(mesh, 1)->begin, 0);
  EXPECT_EQ(up.RangeAt(mesh, 1)->begin, 4);
  EXPECT_EQ(up.ExpertsAt(mesh, 2)->begin, 3);
  EXPECT_EQ(up.RangeAt(mesh, 2)->begin, 0);
}

}  // namespace
}  // namespace memplan
